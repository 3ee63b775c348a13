// The ways to multiply weights by inputs. A tile is written once over these.
//
// A step is one 32-bit lane of weights for each of a panel's 16 columns, and covers kDepth inputs. It is multiplied
// in kParts instructions; each takes Weights(lanes, part) and the next 32 bits of the row, repeated in every lane.
#pragma once

#include "simd/products.h"
#include "simd/rows.h"

namespace moe_fuse {
namespace {

template <int kStepDepth, int kStepParts, Encoding kRowEncoding, class Accumulator>
struct Dot {
  static constexpr int kDepth = kStepDepth;
  static constexpr int kParts = kStepParts;
  static constexpr Encoding kEncoding = kRowEncoding;
  using Sum = Accumulator;

  static constexpr int kLaneBytes = 4;
  // The longest group that a Sum holds, or that the inputs' precision allows. Zero if the weights have no scales.
  static constexpr int kMaxGroup = 0;
  // Whether Weights() costs enough to be worth sharing among more rows.
  static constexpr bool kUnpacks = false;
  // The code that stands for zero when none are stored.
  static constexpr int kZeroPoint = 0;

  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int) { return Load<Int>(lanes); }
  MOE_FUSE_INLINE static Sum Start(const RowGroup&) { return Sum{}; }
  MOE_FUSE_INLINE static Float Total(Float sum, const RowGroup&) { return sum; }
};

// Integer codes of kBits by integer inputs; with no bits, signed integers.
template <int kBits, int kDepth, int kParts, Encoding kEncoding>
struct IntegerDot : Dot<kDepth, kParts, kEncoding, Int> {
  // In a longer group of bytes, an outlier would take the precision from too many of its neighbours.
  static constexpr int kMaxGroup = kEncoding == Encoding::kInt8 ? 64 : 128;
  static constexpr int kZeroPoint = (1 << kBits) / 2;
  static constexpr int kZeroPointInProducts = kZeroPoint;

  // A load, where subtracting afterwards would take an arithmetic unit.
  MOE_FUSE_INLINE static Int Start(const RowGroup& group) { return Int{} + (kBits ? group.start : 0); }
  MOE_FUSE_INLINE static Float Total(Int sum, const RowGroup& group) { return Convert<Float>(sum) * group.scale; }
};

// Exact products in float32.

template <int kDepth>
struct FloatDot : Dot<kDepth, kDepth, Encoding::kFloat32, Float> {
  MOE_FUSE_INLINE static Float Add(Float sum, Float weights, const std::byte* input) {
    return AddProducts(sum, weights, Splat(Load<float>(input)));
  }
};

struct Float32Weights : FloatDot<1> {
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int) { return Load<Float>(lanes); }
};

struct Float16Weights : FloatDot<1> {
  static constexpr int kLaneBytes = 2;
  static constexpr bool kUnpacks = true;
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int) { return LoadFloat16(lanes); }
};

struct Bfloat16Weights : FloatDot<2> {
  static constexpr bool kUnpacks = true;
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    const Bits pairs = Load<Bits>(lanes);
    return BitCast<Float>(part == 0 ? pairs << 16 : pairs & Constant<0xFFFF0000>());
  }
};

template <int kBits>
struct CodesAsFloats : FloatDot<32 / kBits> {
  static constexpr int kMaxGroup = kChunk;
  static constexpr int kZeroPoint = 1 << (kBits - 1);
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    const Bits codes = Load<Bits>(lanes) >> (part % 4 * 8 + part / 4 * 4);
#if defined(MOE_FUSE_AVX512)
    if (kBits == 4) return LookUp(Float{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}, codes);
#endif
    return Convert<Float>(BitCast<Int>(codes & ((1 << kBits) - 1))) - float{kZeroPoint};
  }
};

// Lossy products, on whatever instructions the level has.

#if defined(MOE_FUSE_BF16_DOT)
struct Bfloat16Pairs : Dot<2, 1, Encoding::kBfloat16, Float> {
  MOE_FUSE_INLINE static Float Add(Float sum, Int weights, const std::byte* input) {
    return DotBfloat16(sum, weights, DotOperand(input));
  }
};
#endif

#if defined(MOE_FUSE_X86)
// Twice the products per instruction that float32 has.
template <int kBits, int kDepth>
struct WordDot : IntegerDot<kBits, kDepth, kDepth / 2, Encoding::kInt16> {
  MOE_FUSE_INLINE static Int Add(Int sum, Int weights, const std::byte* input) {
    return DotWords(sum, weights, DotOperand(input));
  }
};
#endif

MOE_FUSE_INLINE Int Nibbles(const std::byte* lanes, int part) {
  return BitCast<Int>(Load<Bits>(lanes) >> (4 * part) & Constant<0x0F0F0F0F>());
}

#if defined(MOE_FUSE_BYTE_DOT)
template <int kBits>
struct ByteDot : IntegerDot<kBits, 32 / kBits, 8 / kBits, Encoding::kInt8> {
  MOE_FUSE_INLINE static Int Add(Int sum, Int weights, const std::byte* input) {
    return DotBytes(sum, weights, DotOperand(input));
  }
};

struct Int8Codes : ByteDot<8> {
  static constexpr int kZeroPointInProducts = kDotBytesIsSigned ? 0 : kZeroPoint;
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int) {
    return BitCast<Int>(Load<Bits>(lanes) ^ (kDotBytesIsSigned ? 0x80808080 : 0));
  }
};

struct Int4Codes : ByteDot<4> {
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) { return Nibbles(lanes, part); }
};
#elif defined(MOE_FUSE_X86)
// Without VNNI, products of full bytes saturate. Avoiding that costs as much as int16 does, which is more precise.
struct Int8Codes : WordDot<8, 4> {
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) { return WidenBytePair(Load<Int>(lanes), part); }
};

struct Int4Codes : IntegerDot<4, 8, 2, Encoding::kInt8> {
  static constexpr int kMaxGroup = 32;  // each int16 sum gets 16 products of at most 15 * 127
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) { return Nibbles(lanes, part); }
  MOE_FUSE_INLINE static Int Add(Int sum, Int weights, const std::byte* input) {
    return DotSmallBytes(sum, weights, DotOperand(input));
  }
  MOE_FUSE_INLINE static Int Start(const RowGroup&) { return Int{}; }
  MOE_FUSE_INLINE static Float Total(Int sum, const RowGroup& group) {
    return IntegerDot::Total(DotWords(IntegerDot::Start(group), sum, Int{} + 0x00010001), group);
  }
};
#endif

}  // namespace
}  // namespace moe_fuse
