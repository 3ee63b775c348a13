// The vector layer: the compiler's generic vectors, plus the few instructions that they cannot express.
//
// This folder is compiled once per level, each time in a translation unit of its own. Everything in it has internal
// linkage, so that the linker cannot hand one level's code to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(MOE_FUSE_EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#undef _mm512_madd_epi16  // SIMDe 0.7.4 gives this alias the wrong parameters
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#elif defined(MOE_FUSE_AVX512) || defined(MOE_FUSE_AVX2)
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 says so of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#define MOE_FUSE_NATIVE_X86
#elif defined(MOE_FUSE_NEON)
#include <arm_neon.h>
#endif

// Loops over registers must unroll, or their arrays stay in memory.
#define MOE_FUSE_UNROLL _Pragma("GCC unroll 32")
#define MOE_FUSE_UNROLL_BY_8 _Pragma("GCC unroll 8")
#define MOE_FUSE_INLINE [[gnu::always_inline]] inline

namespace moe_fuse {
namespace {

#if defined(MOE_FUSE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#define MOE_FUSE_X86(name) _mm512_##name
using NativeInt = __m512i;
#elif defined(MOE_FUSE_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#define MOE_FUSE_X86(name) _mm256_##name
using NativeInt = __m256i;
#elif defined(MOE_FUSE_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;

using Float = Vector<float>;
using Int = Vector<int32_t>;
using Bits = Vector<uint32_t>;

template <class T>
MOE_FUSE_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MOE_FUSE_INLINE void Store(T value, void* to) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
MOE_FUSE_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Load<To>(&value);
}

// Into the second-level cache. Any address will do.
MOE_FUSE_INLINE void Prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Into the first-level cache, which is faster for what is wanted within a microsecond.
MOE_FUSE_INLINE void PrefetchNear(const std::byte* address) { __builtin_prefetch(address, 0, 3); }

// Makes the compiler load again what it would otherwise keep, at the cost of a register that a tile cannot spare.
MOE_FUSE_INLINE void ForgetLoads() { asm volatile("" ::: "memory"); }
MOE_FUSE_INLINE void KeepInMemory(const void* values) { asm volatile("" ::"r"(values) : "memory"); }

// Four lanes, repeated.
template <uint32_t kA, uint32_t kB, uint32_t kC, uint32_t kD>
MOE_FUSE_INLINE Bits Constant() {
#if defined(MOE_FUSE_AVX512)
  return Bits{kA, kB, kC, kD, kA, kB, kC, kD, kA, kB, kC, kD, kA, kB, kC, kD};
#elif defined(MOE_FUSE_AVX2)
  // A tile has no register left for it. As a variable, it stays an operand in memory.
  [[gnu::used]] static Bits lanes = {kA, kB, kC, kD, kA, kB, kC, kD};
  return lanes;
#else
  return Bits{kA, kB, kC, kD};
#endif
}

template <uint32_t kLane>
MOE_FUSE_INLINE Bits Constant() {
  return Constant<kLane, kLane, kLane, kLane>();
}

// Past the caches, which spares reading the line first. `to` is aligned, and FinishStreaming() must follow.
MOE_FUSE_INLINE void StoreStreaming(Float value, std::byte* to) {
#if defined(MOE_FUSE_NATIVE_X86)
  MOE_FUSE_X86(stream_ps)(reinterpret_cast<float*>(to), value);
#else
  Store(value, to);
#endif
}

MOE_FUSE_INLINE void FinishStreaming() {
#if defined(MOE_FUSE_X86)
  _mm_sfence();
#endif
}

// Converts each lane's value.
template <class To, class From>
MOE_FUSE_INLINE To Convert(From value) {
  return __builtin_convertvector(value, To);
}

MOE_FUSE_INLINE Float Splat(float value) { return value - Float{}; }

// A NaN in `a` is kept.
template <class T>
MOE_FUSE_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MOE_FUSE_INLINE T Max(T a, T b) {
  return b > a ? b : a;
}

// Folds all lanes into one, by halves.
template <class T, int kCount = kLanes, class Operation>
MOE_FUSE_INLINE T Reduce(Vector<T, kCount> lanes, Operation operation) {
  if constexpr (kCount == 4) {
    const Vector<T, 4> pairs = operation(lanes, Vector<T, 4>{lanes[2], lanes[3], lanes[0], lanes[1]});
    return operation(pairs, Vector<T, 4>{pairs[1], pairs[0], pairs[3], pairs[2]})[0];
  } else {
    Vector<T, kCount / 2> halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return Reduce<T, kCount / 2>(operation(halves[0], halves[1]), operation);
  }
}

// The total of each of four vectors' lanes.
MOE_FUSE_INLINE Vector<float, 4> SumLanes(const Float (&vectors)[4]) {
#if defined(MOE_FUSE_NATIVE_X86)
  const auto pair = [](Float a, Float b) -> Float {
    return MOE_FUSE_X86(unpacklo_ps)(a, b) + MOE_FUSE_X86(unpackhi_ps)(a, b);
  };
  const Float first = pair(vectors[0], vectors[1]), second = pair(vectors[2], vectors[3]);
  // Each run of four lanes now gets a part of each total.
  const Float parts = MOE_FUSE_X86(shuffle_ps)(first, second, 0x44) + MOE_FUSE_X86(shuffle_ps)(first, second, 0xEE);
#if defined(MOE_FUSE_AVX512)
  const __m256 halves = _mm512_castps512_ps256(parts) + _mm512_extractf32x8_ps(parts, 1);
#else
  const __m256 halves = parts;
#endif
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
#else
  Vector<float, 4> totals;
  for (int i = 0; i < 4; ++i) totals[i] = Reduce<float>(vectors[i], [](auto a, auto b) { return a + b; });
  return totals;
#endif
}

// a * b + c
MOE_FUSE_INLINE Float Fma(Float a, Float b, Float c) {
#if defined(MOE_FUSE_X86)
  return MOE_FUSE_X86(fmadd_ps)(a, b, c);
#elif defined(MOE_FUSE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// One 16-bit value to a lane, zero-extended. GCC splits the generic conversion in two on x86.
MOE_FUSE_INLINE Bits LoadWords(const std::byte* from) {
#if defined(MOE_FUSE_NATIVE_X86)
  return BitCast<Bits>(MOE_FUSE_X86(cvtepu16_epi32)(Load<Vector<long long, kLanes / 4>>(from)));
#else
  return Convert<Bits>(Load<Vector<uint16_t>>(from));
#endif
}

// One byte to a lane, zero-extended.
MOE_FUSE_INLINE Int LoadBytes(const std::byte* from) {
#if defined(MOE_FUSE_NATIVE_X86) && defined(MOE_FUSE_AVX512)
  return BitCast<Int>(_mm512_cvtepu8_epi32(Load<__m128i>(from)));
#else
  return Convert<Int>(Convert<Vector<uint16_t>>(Load<Vector<uint8_t>>(from)));
#endif
}

// The low byte of each lane.
MOE_FUSE_INLINE void StoreBytes(Bits lanes, std::byte* to) {
#if defined(MOE_FUSE_AVX512)
  Store(Convert<Vector<uint8_t>>(lanes), to);
#else
  Store(Convert<Vector<uint8_t>>(Convert<Vector<uint16_t>>(lanes)), to);  // at once, GCC would go lane by lane
#endif
}

MOE_FUSE_INLINE Float LoadFloat16(const std::byte* from) {
#if defined(MOE_FUSE_NATIVE_X86)
  return MOE_FUSE_X86(cvtph_ps)(Load<Vector<long long, kLanes / 4>>(from));
#elif defined(MOE_FUSE_NEON)
  return vcvt_f32_f16(Load<float16x4_t>(from));
#else
  const Bits half = LoadWords(from), size = half & 0x7FFF;
  const Bits subnormal = BitCast<Bits>(Convert<Float>(BitCast<Int>(size)) * 0x1p-24f);
  const Bits normal = (size << 13) + ((127 - 15) << 23), not_finite = size << 13 | 0x7F800000;
  return BitCast<Float>((size < 0x400 ? subnormal : size < 0x7C00 ? normal : not_finite) | (half & 0x8000) << 16);
#endif
}

}  // namespace
}  // namespace moe_fuse
