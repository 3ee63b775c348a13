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
  // A cheaper Dot for the steps whose codes allow it, or void.
  using Shortcut = void;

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
  static constexpr uint32_t kStartBits = ~0u;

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

// Where a lane holds the code of its `part`-th input.
constexpr int CodeShift(int part) { return part % 4 * 8 + part / 4 * 4; }

template <int kBits>
struct CodesAsFloats : FloatDot<32 / kBits> {
  static constexpr int kMaxGroup = kChunk;
  static constexpr int kZeroPoint = 1 << (kBits - 1);
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    const Bits codes = Load<Bits>(lanes) >> CodeShift(part);
#if defined(MOE_FUSE_AVX512)
    if (kBits == 4) return LookUp(Float{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}, codes);
#endif
    return Convert<Float>(BitCast<Int>(codes & ((1 << kBits) - 1))) - float{kZeroPoint};
  }
};

// A small float's fields are moved into a float32's, and its exponent is raised: a subnormal float32 would take a
// hundred cycles to multiply.
template <int kExponentBits, int kMantissaBits>
struct SmallFloats : FloatDot<32 / (1 + kExponentBits + kMantissaBits)> {
  static constexpr int kMaxGroup = kChunk;
  static constexpr uint32_t kRaise = 112 << 23;
  static constexpr uint32_t kFields = 1u << 31 | ((1 << (kExponentBits + kMantissaBits)) - 1) << (23 - kMantissaBits);

  static constexpr float kUnit = 1 << (16 - (1 << (kExponentBits - 1)));  // what that leaves to multiply by

  // `moved` has the code's fields in their places, among other bits.
  MOE_FUSE_INLINE static Float AsNormal(Bits moved) {
    return BitCast<Float>((moved & Constant<kFields>()) | Constant<kRaise>());
  }
  // With an exponent of 0 there is no leading 1. Any other value is left as it is.
  MOE_FUSE_INLINE static Float WithSubnormals(Float value) {
    return Fma(value, Splat(2), -AtLeast(value, BitCast<float>(kRaise + (1 << 23))));
  }
  MOE_FUSE_INLINE static Float Total(Float sum, const RowGroup&) { return sum * kUnit; }
};

// E4M3 with an exponent above 0, as all but one in thousands have. None is NaN.
struct NormalFp8 : SmallFloats<4, 3> {
  static constexpr uint8_t kNeededBits = 0x78;  // every code has one of them
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    const auto pairs = Load<Vector<uint16_t, 2 * kLanes>>(lanes);
    const Bits two = BitCast<Bits>(BitCast<Vector<int16_t, 2 * kLanes>>(part % 2 ? pairs : pairs << 8) >> 4);
    return AsNormal(part < 2 ? two << 16 : two);
  }
};

struct Fp8AsFloats : NormalFp8 {
  using Shortcut = NormalFp8;
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    return WithSubnormals(NormalFp8::Weights(lanes, part));
  }
};

// E2M1.
#if defined(MOE_FUSE_AVX512)
struct Fp4AsFloats : FloatDot<8> {
  static constexpr int kMaxGroup = kChunk;
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    const Float levels = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return LookUp(levels, Load<Bits>(lanes) >> CodeShift(part));
  }
};
#elif defined(MOE_FUSE_AVX2)
struct Fp4AsFloats : FloatDot<8> {
  static constexpr int kMaxGroup = kChunk;
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    // The code's own low bits land beside its sign, and cancel those that the table holds there.
    const Bits sizes = BitCast<Bits>(Float{0, 0.5, 1, 1.5, 2, 3, 4, 6}) ^ Bits { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
    const Bits codes = Load<Bits>(lanes) >> CodeShift(part);
    return BitCast<Float>(BitCast<Bits>(LookUp(BitCast<Float>(sizes), codes)) ^ codes << 28);
  }
};
#else
struct Fp4AsFloats : SmallFloats<2, 1> {
  MOE_FUSE_INLINE static Float Weights(const std::byte* lanes, int part) {
    return WithSubnormals(AsNormal(BitCast<Bits>(BitCast<Int>(Load<Bits>(lanes) << (28 - CodeShift(part))) >> 6)));
  }
};
#endif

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

struct Int8AsWords : WordDot<8, 4> {
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) { return WidenBytePair(Load<Int>(lanes), part); }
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
using Int8Codes = Int8AsWords;

struct Int4Codes : IntegerDot<4, 8, 2, Encoding::kInt8> {
  static constexpr int kMaxGroup = 32;            // each int16 sum ends within 32 products of at most 8 * 127
  static constexpr uint32_t kStartBits = 0xFFFF;  // a lane's first sum takes all of it
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) { return Nibbles(lanes, part); }
  MOE_FUSE_INLINE static Int Add(Int sum, Int weights, const std::byte* input) {
    return DotSmallBytes(sum, weights, DotOperand(input));
  }
  MOE_FUSE_INLINE static Float Total(Int sum, const RowGroup& group) {
    return IntegerDot::Total(WidenWordPairs(sum), group);
  }
};
#endif

#if defined(MOE_FUSE_X86) || defined(MOE_FUSE_BYTE_DOT)
// Twice an E2M1 value is an integer from -12 to 12.
struct Fp4Codes : Int4Codes {
#if !defined(MOE_FUSE_BYTE_DOT)
  static constexpr int kMaxGroup = 16;  // each int16 sum ends within 16 products of at most 12 * 127
#endif
  static constexpr int kZeroPointInProducts = 12;
  MOE_FUSE_INLINE static Int Weights(const std::byte* lanes, int part) {
    return LookUpBytes(Constant<0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608>(), Nibbles(lanes, part));
  }
  MOE_FUSE_INLINE static Float Total(Int sum, RowGroup group) {
    group.scale /= 2;
    return Int4Codes::Total(sum, group);
  }
};
#endif

}  // namespace
}  // namespace moe_fuse
