// What both ways of attending share: the rotation of a head, and the cache's rows.
#pragma once

#include "core/level.h"
#include "simd/activations.h"

namespace moe_fuse {
namespace {

// A running maximum starts here and not at minus infinity, from which a hidden score could not be subtracted.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Positions are taken this many at a time, so that their scores stay in the first-level cache.
constexpr int kPositionBlock = 64;

MOE_FUSE_INLINE bool Sees(const Sight& sight, int64_t position) {
  return position >= sight.begin && position < sight.end && (!sight.gaps || sight.gaps[position]);
}

// Writes one head of a query or a key, times `factor`, rotated by its token's angles if the node has any.
inline void Rotate(const AttentionJob& job, int64_t token, const float* x, float factor, Type type, std::byte* to) {
  const int64_t width = job.width, half = width / 2, size = SizeOf(type);
  if (!job.cos) {
    for (int64_t i = 0; i < width; i += kLanes)
      StoreFloats(type, LoadUpTo(x + i, width - i) * factor, to + i * size, width - i);
    return;
  }
  const float *cos = job.cos + token * width, *sin = job.sin + token * width;
  for (int64_t i = 0, j = half; i < half; i += kLanes, j += kLanes) {
    const int64_t left = half - i;
    const Float low = LoadUpTo(x + i, left), high = LoadUpTo(x + j, left);
    StoreFloats(type, (low * LoadUpTo(cos + i, left) - high * LoadUpTo(sin + i, left)) * factor, to + i * size, left);
    StoreFloats(type, (high * LoadUpTo(cos + j, left) + low * LoadUpTo(sin + j, left)) * factor, to + j * size, left);
  }
}

// `head` counts through the batch.
MOE_FUSE_INLINE std::byte* KeyRow(const AttentionJob& job, int64_t head, int64_t position) {
  return job.keys + (head * job.capacity + position) * job.width * SizeOf(job.cache_type);
}

MOE_FUSE_INLINE std::byte* ValueRow(const AttentionJob& job, int64_t head, int64_t position) {
  return job.values + (head * job.capacity + position) * job.value_width * SizeOf(job.cache_type);
}

inline void ExtendCache(const AttentionJob& job, int64_t head) {
  const int64_t width = job.value_width;
  for (int64_t t = 0; t < job.tokens; ++t) {
    const int64_t token = head / job.cached_heads * job.tokens + t, position = job.positions - job.tokens + t;
    const int64_t source = token * job.cached_heads + head % job.cached_heads;
    Rotate(job, token, job.key + source * job.width, 1, job.cache_type, KeyRow(job, head, position));
    std::byte* row = ValueRow(job, head, position);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Float value = LoadUpTo(job.value + source * width + i, width - i);
      StoreFloats(job.cache_type, value, row + i * SizeOf(job.cache_type), width - i);
    }
  }
}

}  // namespace
}  // namespace moe_fuse
