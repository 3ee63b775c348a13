// The loops that block_limits.py times, each on one thread. They are built for the host, apart from the kernels.
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Float __attribute__((vector_size(4 * kLanes)));
typedef int32_t Int __attribute__((vector_size(4 * kLanes)));

// Makes the compiler compute a value, and forget what it knows of it.
template <class T>
void Hide(T& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// Returns the number of operations: two for each product.
template <class T, class Step>
double Repeat(int products_per_lane, Step step) {
  constexpr int kChains = 12, kRepeats = 4'000'000;
  T sums[kChains] = {}, operand = {};
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 12
    for (T& sum : sums) {
      Hide(operand);
      sum = step(sum, operand);
      Hide(sum);
    }
  }
  return 2.0 * products_per_lane * kLanes * kChains * kRepeats;
}

}  // namespace

extern "C" double fp32() {
  return Repeat<Float>(1, [](Float sum, Float a) { return sum * a + a; });
}

// The fastest instruction on any 16-bit operands. That for bfloat16 is no faster than that for int16 on any x86.
extern "C" double bf16() {
#if defined(__AVX512VNNI__)
  return Repeat<__m512i>(2, [](__m512i sum, __m512i a) { return _mm512_dpwssd_epi32(sum, a, a); });
#elif defined(__AVX512BW__)
  return Repeat<Int>(2, [](Int sum, Int a) { return sum + (Int)_mm512_madd_epi16((__m512i)a, (__m512i)a); });
#elif defined(__AVX2__)
  return Repeat<Int>(2, [](Int sum, Int a) { return sum + (Int)_mm256_madd_epi16((__m256i)a, (__m256i)a); });
#elif defined(__ARM_FEATURE_BF16)
  return Repeat<Float>(2, [](Float sum, Float a) { return vbfdotq_f32(sum, (bfloat16x8_t)a, (bfloat16x8_t)a); });
#else
  return fp32();
#endif
}

extern "C" double int8() {
#if defined(__AVX512VNNI__)
  return Repeat<__m512i>(4, [](__m512i sum, __m512i a) { return _mm512_dpbusd_epi32(sum, a, a); });
#elif defined(__AVX512BW__)
  return Repeat<__m512i>(4, [](__m512i sum, __m512i a) { return _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, a)); });
#elif defined(__AVX2__)
  return Repeat<__m256i>(4, [](__m256i sum, __m256i a) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, a)); });
#elif defined(__ARM_FEATURE_DOTPROD)
  return Repeat<Int>(4, [](Int sum, Int a) { return vdotq_s32(sum, (int8x16_t)a, (int8x16_t)a); });
#else
  return fp32();
#endif
}

// Returns the number of bytes. Interleaved streams, each fetched a little ahead, are the fastest way to read them.
extern "C" double read_streams(const char* memory, int64_t bytes) {
  constexpr int kStreams = 11, kLine = 64, kLead = 1024;
  const int64_t length = bytes / kLine / kStreams * kLine;
  Int sum = {};
  for (const char* line = memory; line != memory + length; line += kLine) {
    for (int stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(line + stream * length + kLead);
      sum += *reinterpret_cast<const Int*>(line + stream * length);
    }
  }
  Hide(sum);
  return length * kStreams;
}
