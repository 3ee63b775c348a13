// One level's entry points. CMakeLists.txt compiles this file once for each, naming it in MOE_FUSE_LEVEL.
#include "core/level.h"

#include "simd/attend_block.h"
#include "simd/attend_segment.h"
#include "simd/multiply.h"

#define MOE_FUSE_QUOTE(name) #name
#define MOE_FUSE_NAME(name) MOE_FUSE_QUOTE(name)

namespace moe_fuse {
namespace {

void CombineToken(const CombineJob& job, int64_t token) {
  const auto [type, rows, y, inverse, mix, k, width] = job;
  const int64_t size = SizeOf(type);
  for (int64_t i = 0; i < width; i += kLanes) {
    Float sum = {};
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice) {
      const Float row = LoadFloats(type, rows + (inverse[choice] * width + i) * size, width - i);
      sum = Fma(row, Splat(mix ? mix[choice] : 1), sum);
    }
    StoreFloats(type, sum, y + (token * width + i) * size, width - i);
  }
}

}  // namespace

extern const Level MOE_FUSE_LEVEL = {
    MOE_FUSE_NAME(MOE_FUSE_LEVEL), Widen, Multiply, CombineToken, ExtendCache, kQueryBlock, AttendBlock, AttendSegment};

}  // namespace moe_fuse
