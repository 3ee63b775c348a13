// The chip's 16-bit floats, under their Ascend C names. They only store and convert.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulator {

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Drops the low bits, rounding to nearest and ties to even.
inline uint32_t RoundedShift(uint32_t value, int bits) {
  return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

}  // namespace emulator

class bfloat16_t {
 public:
  bfloat16_t() = default;
  explicit bfloat16_t(float value)
      : bits_(std::isnan(value) ? 0x7FC0 : emulator::RoundedShift(emulator::BitCast<uint32_t>(value), 16)) {}

  explicit operator float() const { return emulator::BitCast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class half {
 public:
  half() = default;
  explicit half(float value) : bits_((std::signbit(value) ? kSign : 0) | Encode(std::fabs(value))) {}

  explicit operator float() const {
    const uint32_t rest = bits_ & ~kSign;
    const float subnormal = static_cast<float>(static_cast<int32_t>(rest)) * 0x1p-24f;
    const uint32_t normal = (rest << kDroppedBits) + (rest >= kInfinity ? 2 * kRebias : kRebias);
    const uint32_t magnitude = rest < kSmallestNormal ? emulator::BitCast<uint32_t>(subnormal) : normal;
    return emulator::BitCast<float>(magnitude | (bits_ & kSign) << 16);
  }

 private:
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7C00;
  static constexpr uint32_t kNan = 0x7E00;
  static constexpr uint32_t kSmallestNormal = 0x0400;
  static constexpr int kDroppedBits = 13;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static uint32_t Encode(float magnitude) {
    if (!(magnitude < 65536.0f)) {
      return std::isnan(magnitude) ? kNan : kInfinity;
    }
    if (magnitude < 0x1p-14f) {
      return static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
    }
    return emulator::RoundedShift(emulator::BitCast<uint32_t>(magnitude) - kRebias, kDroppedBits);
  }

  uint16_t bits_;
};
