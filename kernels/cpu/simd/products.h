// The instructions that multiply and add within a tile, and those that prepare their operands.
#pragma once

#include "simd/vector.h"

namespace moe_fuse {
namespace {

// On x86, adding to a sum is a line of assembly, and elsewhere its `equivalent`. Given intrinsics, GCC regroups the
// additions and copies sums from register to register.
#if defined(MOE_FUSE_NATIVE_X86)
#define MOE_FUSE_ACCUMULATE(instruction, sums, a, b, equivalent) \
  asm volatile(instruction " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#define MOE_FUSE_ADD(instruction, sums, a, equivalent) asm volatile(instruction " %1, %0, %0" : "+v"(sums) : "v"(a))
#else
#define MOE_FUSE_ACCUMULATE(instruction, sums, a, b, equivalent) sums = BitCast<decltype(sums)>(equivalent)
#define MOE_FUSE_ADD(instruction, sums, a, equivalent) sums = BitCast<decltype(sums)>(equivalent)
#endif

// AVX-VNNI has the names of AVX-512's instructions, in the older encoding.
#if defined(MOE_FUSE_AVX2)
#define MOE_FUSE_VNNI "%{vex%} "
#else
#define MOE_FUSE_VNNI ""
#endif

MOE_FUSE_INLINE Float AddProducts(Float sums, Float a, Float b) {
  MOE_FUSE_ACCUMULATE("vfmadd231ps", sums, a, b, Fma(a, b, sums));
  return sums;
}

// Dot products work within each 32-bit lane. Their `b` is the same for all, and Arm's take it from the first lane.
MOE_FUSE_INLINE Int DotOperand(const std::byte* from) {
#if defined(MOE_FUSE_NEON)
  return Load<Int>(from);  // a row has more after its values
#else
  return Int{} + Load<int32_t>(from);
#endif
}

#if defined(MOE_FUSE_X86)
MOE_FUSE_INLINE NativeInt Native(Int lanes) { return BitCast<NativeInt>(lanes); }

// Two int16 by two int16.
MOE_FUSE_INLINE Int DotWords(Int sums, Int a, Int b) {
#if defined(MOE_FUSE_BYTE_DOT)
  MOE_FUSE_ACCUMULATE(MOE_FUSE_VNNI "vpdpwssd", sums, a, b,
                      MOE_FUSE_X86(add_epi32)(Native(sums), MOE_FUSE_X86(madd_epi16)(Native(a), Native(b))));
#else
  const Int products = BitCast<Int>(MOE_FUSE_X86(madd_epi16)(Native(a), Native(b)));
  MOE_FUSE_ADD("vpaddd", sums, products, sums + products);
#endif
  return sums;
}

// Four uint8 by four int8, into two int16 sums to a lane. They wrap round.
MOE_FUSE_INLINE Int DotSmallBytes(Int sums, Int a, Int b) {
  const NativeInt products = MOE_FUSE_X86(maddubs_epi16)(Native(a), Native(b));
  MOE_FUSE_ADD("vpaddw", sums, products, MOE_FUSE_X86(add_epi16)(Native(sums), products));
  return sums;
}

// The sum of each lane's two int16.
MOE_FUSE_INLINE Int WidenWordPairs(Int sums) {
  return BitCast<Int>(MOE_FUSE_X86(madd_epi16)(Native(sums), Native(Int{} + 0x00010001)));
}

// The low halves of two lanes, in one.
MOE_FUSE_INLINE Bits JoinWords(Bits low, Bits high) {
#if defined(MOE_FUSE_AVX512)
  const Bits picks = Constant<0x01000000, 0x05040000, 0x09080000, 0x0D0C0000>();
  return BitCast<Bits>(_mm512_mask_shuffle_epi8(BitCast<NativeInt>(low), 0xCCCCCCCCCCCCCCCC, BitCast<NativeInt>(high),
                                                BitCast<NativeInt>(picks)));
#else
  return BitCast<Bits>(_mm256_blend_epi16(BitCast<NativeInt>(low), BitCast<NativeInt>(high << 16), 0xAA));
#endif
}

// Bytes 2 * pair and 2 * pair + 1 of each lane, as two int16.
MOE_FUSE_INLINE Int WidenBytePair(Int bytes, int pair) {
  const Bits picks = pair == 0 ? Constant<0x80018000, 0x80058004, 0x80098008, 0x800D800C>()
                               : Constant<0x80038002, 0x80078006, 0x800B800A, 0x800F800E>();
  return BitCast<Int>(MOE_FUSE_X86(shuffle_epi8)(Native(bytes), BitCast<NativeInt>(picks)));
}
#endif

#if defined(MOE_FUSE_AVX512)
// By the low four bits of each lane.
MOE_FUSE_INLINE Float LookUp(Float table, Bits lanes) {
  return _mm512_permutexvar_ps(BitCast<NativeInt>(lanes), table);
}
#elif defined(MOE_FUSE_AVX2)
// By the low three.
MOE_FUSE_INLINE Float LookUp(Float table, Bits lanes) {
  return _mm256_permutevar8x32_ps(table, BitCast<NativeInt>(lanes));
}
#endif

// Each byte, which is below 16, picks one of the table's first 16.
#if defined(MOE_FUSE_X86)
MOE_FUSE_INLINE Int LookUpBytes(Bits table, Int bytes) {
  return BitCast<Int>(MOE_FUSE_X86(shuffle_epi8)(BitCast<NativeInt>(table), Native(bytes)));
}
#elif defined(MOE_FUSE_NEON)
MOE_FUSE_INLINE Int LookUpBytes(Bits table, Int bytes) {
  return BitCast<Int>(vqtbl1q_u8(BitCast<uint8x16_t>(table), BitCast<uint8x16_t>(bytes)));
}
#endif

// Whether every byte of every vector that it is shown has one of some bits.
class EveryByte {
 public:
#if defined(MOE_FUSE_NATIVE_X86) && defined(MOE_FUSE_AVX512)
  MOE_FUSE_INLINE void Show(Int bytes, uint8_t bits) {
    has_ = _mm512_mask_test_epi8_mask(has_, Native(bytes), _mm512_set1_epi8(bits));
  }
  MOE_FUSE_INLINE bool Holds() const { return _kortestc_mask64_u8(has_, has_); }

 private:
  __mmask64 has_ = ~0ull;
#else
  MOE_FUSE_INLINE void Show(Int bytes, uint8_t bits) { least_ = Min(least_, BitCast<Bytes>(bytes) & bits); }
  MOE_FUSE_INLINE bool Holds() const {
#if defined(MOE_FUSE_NATIVE_X86)
    return !_mm256_movemask_epi8(BitCast<NativeInt>(least_ == 0));
#else
    return !Reduce<int32_t>(BitCast<Int>(least_ == 0), [](auto a, auto b) { return a | b; });
#endif
  }

 private:
  using Bytes = Vector<uint8_t, 4 * kLanes>;
  Bytes least_ = ~Bytes{};
#endif
};

// The sign of `x`, with the larger magnitude of the two. Both are finite.
MOE_FUSE_INLINE Float AtLeast(Float x, float size) {
#if defined(MOE_FUSE_NATIVE_X86) && defined(MOE_FUSE_AVX512)
  return _mm512_range_ps(x, Splat(size), 3);
#else
  const Bits sign = BitCast<Bits>(x) & Constant<1u << 31>();
  return BitCast<Float>(BitCast<Bits>(Max(BitCast<Int>(BitCast<Bits>(x) ^ sign), BitCast<Int>(Splat(size)))) | sign);
#endif
}

#if defined(MOE_FUSE_BYTE_DOT)
// Four bytes by four int8. The former are unsigned on x86 and signed on Arm.
#if defined(MOE_FUSE_X86)
constexpr bool kDotBytesIsSigned = false;
MOE_FUSE_INLINE Int DotBytes(Int sums, Int a, Int b) {
  MOE_FUSE_ACCUMULATE(MOE_FUSE_VNNI "vpdpbusd", sums, a, b,
                      MOE_FUSE_X86(dpbusd_epi32)(Native(sums), Native(a), Native(b)));
  return sums;
}
#else
constexpr bool kDotBytesIsSigned = true;
MOE_FUSE_INLINE Int DotBytes(Int sums, Int a, Int b) {
  return vdotq_laneq_s32(sums, BitCast<int8x16_t>(a), BitCast<int8x16_t>(b), 0);
}
#endif
#endif

#if defined(MOE_FUSE_BF16_DOT)
// Two bfloat16 by two bfloat16.
MOE_FUSE_INLINE Float DotBfloat16(Float sums, Int a, Int b) {
#if defined(MOE_FUSE_X86)
  MOE_FUSE_ACCUMULATE("vdpbf16ps", sums, a, b, _mm512_dpbf16_ps(sums, BitCast<__m512bh>(a), BitCast<__m512bh>(b)));
  return sums;
#else
  return vbfdotq_laneq_f32(sums, BitCast<bfloat16x8_t>(a), BitCast<bfloat16x8_t>(b), 0);
#endif
}
#endif

}  // namespace
}  // namespace moe_fuse
