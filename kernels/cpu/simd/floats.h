// Loads and stores the three floating-point types as vectors of float32.
#pragma once

#include "core/tensor.h"
#include "simd/vector.h"

namespace moe_fuse {
namespace {

MOE_FUSE_INLINE Float LoadFloats(Type type, const std::byte* from) {
  if (type == Type::kFloat32) return Load<Float>(from);
  return type == Type::kFloat16 ? LoadFloat16(from) : BitCast<Float>(LoadWords(from) << 16);
}

// Reads no more than `count` values; the other lanes are zero.
MOE_FUSE_INLINE Float LoadFloats(Type type, const std::byte* from, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return LoadFloats(type, from);
  }
  std::byte padded[sizeof(Float)] = {};
  std::memcpy(padded, from, count * SizeOf(type));
  return LoadFloats(type, padded);
}

// The bits of |x|. As integers they order as the magnitudes do, with NaN above all.
MOE_FUSE_INLINE Int MagnitudeBits(Float x) { return BitCast<Int>(x) & 0x7FFFFFFF; }

// Drops the lowest bits, rounding to nearest even.
MOE_FUSE_INLINE Bits RoundOff(Bits bits, int count) {
  return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

MOE_FUSE_INLINE Vector<uint16_t> ToBfloat16(Float x) {
  return Convert<Vector<uint16_t>>(MagnitudeBits(x) > 0x7F800000 ? Bits{} + 0x7FC0 : RoundOff(BitCast<Bits>(x), 16));
}

MOE_FUSE_INLINE Vector<uint16_t> ToFloat16(Float x) {
#if defined(MOE_FUSE_NATIVE_X86)
  return BitCast<Vector<uint16_t>>(MOE_FUSE_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MOE_FUSE_NEON)
  return BitCast<Vector<uint16_t>>(vcvt_f16_f32(x));
#else
  const Int size = MagnitudeBits(x);
  // The last place of 0.5 is worth a float16's smallest step, so the addition does the rounding.
  const Bits subnormal = BitCast<Bits>(BitCast<Float>(size) + 0.5f) - BitCast<uint32_t>(0.5f);
  const Bits normal = Min(RoundOff(BitCast<Bits>(size) - ((127 - 15) << 23), 13), Bits{} + 0x7C00);
  const Bits half = size < BitCast<int32_t>(0x1p-14f) ? subnormal : size > 0x7F800000 ? Bits{} + 0x7E00 : normal;
  return Convert<Vector<uint16_t>>(half | (BitCast<Bits>(x) >> 16 & 0x8000));
#endif
}

MOE_FUSE_INLINE void StoreFloats(Type type, Float x, std::byte* to) {
  if (type == Type::kFloat32) return Store(x, to);
  Store(type == Type::kFloat16 ? ToFloat16(x) : ToBfloat16(x), to);
}

// Writes no more than `count` values.
MOE_FUSE_INLINE void StoreFloats(Type type, Float x, std::byte* to, int64_t count) {
  if (count >= kLanes) [[likely]] {
    return StoreFloats(type, x, to);
  }
  std::byte whole[sizeof(Float)];
  StoreFloats(type, x, whole);
  std::memcpy(to, whole, count * SizeOf(type));
}

MOE_FUSE_INLINE Float LoadUpTo(const float* from, int64_t count) {
  return LoadFloats(Type::kFloat32, reinterpret_cast<const std::byte*>(from), count);
}

MOE_FUSE_INLINE void StoreUpTo(Float x, float* to, int64_t count) {
  StoreFloats(Type::kFloat32, x, reinterpret_cast<std::byte*>(to), count);
}

// Adding this to a float32 of magnitude below 2^22 rounds it to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

// x * factor, to the nearest integer.
MOE_FUSE_INLINE Bits RoundProduct(Float x, Float factor) {
  return BitCast<Bits>(Fma(x, factor, Splat(kRounder))) - BitCast<uint32_t>(kRounder);
}

inline void Widen(Type type, const std::byte* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; type == Type::kFloat16 && i + kLanes <= count; i += kLanes) Store(LoadFloat16(from + 2 * i), to + i);
  for (; i < count; i += kLanes) {
    const Float x = LoadFloats(type, from + i * SizeOf(type), count - i);
    StoreUpTo(x, to + i, count - i);
  }
}

}  // namespace
}  // namespace moe_fuse
