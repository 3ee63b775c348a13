#include "core/level.h"

#include <cstdlib>
#include <cstring>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace moe_fuse {

// CMakeLists.txt builds those of the target's architecture.
extern const Level portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, neon, neon_dot, neon_bf16;

namespace {

// Each level needs all that the one before it does, but for avx2_vnni, which some CPUs with AVX-512 lack.
std::vector<const Level*> DetectLevels() {
  std::vector<const Level*> levels;
  bool supported = true;
  const auto add = [&](const Level& level, bool has_features) {
    supported = supported && has_features;
    if (supported) levels.insert(levels.begin(), &level);
  };
  add(portable, true);
#if defined(__x86_64__)
  add(avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));  // no CPU has these without F16C
#if defined(MOE_FUSE_HAS_AVX_VNNI) && defined(MOE_FUSE_EMULATE_AVX512)
  add(avx2_vnni, true);
#elif defined(MOE_FUSE_HAS_AVX_VNNI)
  unsigned features = 0, unused = 0;  // __builtin_cpu_supports knows this one only in the newest compilers
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (features >> 4 & 1) add(avx2_vnni, true);
#endif
#if defined(MOE_FUSE_EMULATE_AVX512)
  for (const Level* level : {&avx512, &avx512_vnni, &avx512_bf16}) add(*level, true);
#else
  add(avx512,
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
  add(avx512_vnni, __builtin_cpu_supports("avx512vnni"));
  // Intel's bfloat16 dot product has half the rate of its float32 multiply-add, and a quarter of its int16 one.
  add(avx512_bf16, __builtin_cpu_supports("avx512bf16") && !__builtin_cpu_is("intel"));
#endif
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries do not define
  add(neon, true);
  add(neon_dot, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
  add(neon_bf16, getauxval(AT_HWCAP2) & kBf16);
#endif
  return levels;
}

}  // namespace

std::span<const Level* const> SupportedLevels() {
  static const std::vector<const Level*> levels = DetectLevels();
  return levels;
}

const Level& ChooseLevel() {
  const char* forced = std::getenv("MOE_FUSE_CPU");
  std::string names;
  for (const Level* level : SupportedLevels()) {
    if (!forced || !*forced || std::strcmp(forced, level->name) == 0) return *level;
    names += std::string(names.empty() ? "" : ", ") + level->name;
  }
  throw std::runtime_error("MOE_FUSE_CPU names no level that this CPU runs; unset it, or choose from " + names);
}

std::byte* ThreadScratch(size_t bytes) {
  // Kept between runs: fresh pages would cost more to fault in than one token costs to multiply.
  thread_local std::vector<CacheLine> lines;
  if (lines.size() * sizeof(CacheLine) < bytes) lines = std::vector<CacheLine>(CeilDiv(bytes, sizeof(CacheLine)));
  return reinterpret_cast<std::byte*>(lines.data());
}

}  // namespace moe_fuse
