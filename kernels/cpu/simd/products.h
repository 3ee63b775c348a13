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
  MOE_FUSE_ACCUMULATE("vpdpwssd", sums, a, b, _mm512_dpwssd_epi32(Native(sums), Native(a), Native(b)));
#else
  const Int products = BitCast<Int>(MOE_FUSE_X86(madd_epi16)(Native(a), Native(b)));
  MOE_FUSE_ADD("vpaddd", sums, products, sums + products);
#endif
  return sums;
}

// Four uint8 by four int8, into two int16 sums to a lane. Neither may overflow.
MOE_FUSE_INLINE Int DotSmallBytes(Int sums, Int a, Int b) {
  const NativeInt products = MOE_FUSE_X86(maddubs_epi16)(Native(a), Native(b));
  MOE_FUSE_ADD("vpaddw", sums, products, MOE_FUSE_X86(add_epi16)(Native(sums), products));
  return sums;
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
#endif

#if defined(MOE_FUSE_BYTE_DOT)
// Four bytes by four int8. The former are unsigned on x86 and signed on Arm.
#if defined(MOE_FUSE_X86)
constexpr bool kDotBytesIsSigned = false;
MOE_FUSE_INLINE Int DotBytes(Int sums, Int a, Int b) {
  MOE_FUSE_ACCUMULATE("vpdpbusd", sums, a, b, _mm512_dpbusd_epi32(Native(sums), Native(a), Native(b)));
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
