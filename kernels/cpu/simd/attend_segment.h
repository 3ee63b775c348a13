// Attention for one token, which waits for memory: the cache is read once, for all the heads that share it.
#pragma once

#include "simd/cache.h"

namespace moe_fuse {
namespace {

// kHeads queries of one token, on one block of positions. Each row that is read fetches that of the next block.
template <Type kType, int kHeads>
struct SegmentStep {
  using Scores = float[kHeads][kPositionBlock];
  static constexpr int64_t kSize = SizeOf(kType);

  // `queries` are padded with zeros to whole vectors, and lie `stride` floats apart.
  static void Score(const std::byte* keys, int64_t width, int64_t count, const float* queries, int64_t stride,
                    Scores& scores) {
    const int64_t whole = width / kLanes * kLanes, ahead = kPositionBlock * width * kSize;
    for (int64_t p = 0; p < count; ++p, keys += width * kSize) {
      Float sums[kHeads] = {};
      const auto add = [&](int64_t i, Float key) __attribute__((always_inline)) {
        MOE_FUSE_UNROLL
        for (int h = 0; h < kHeads; ++h) sums[h] = Fma(key, Load<Float>(queries + h * stride + i), sums[h]);
      };
      for (int64_t i = 0; i < whole; i += kLanes) {
        Prefetch(keys + ahead + i * kSize);
        add(i, LoadFloats(kType, keys + i * kSize));
      }
      if (whole < width) add(whole, LoadFloats(kType, keys + whole * kSize, width - whole));
      MOE_FUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) scores[h][p] = Reduce<float>(sums[h], [](auto a, auto b) { return a + b; });
    }
  }

  // Turns one head's scores into weights under the new peak, and returns what that leaves of the earlier weights.
  static float Exponentiate(float* scores, int64_t count, float* partial) {
    Float peaks = Splat(partial[kPeak]), totals = {};
    for (int64_t p = 0; p < count; p += kLanes) peaks = Max(peaks, Load<Float>(scores + p));
    const float peak = Reduce<float>(peaks, [](auto a, auto b) { return Max(a, b); });
    for (int64_t p = 0; p < count; p += kLanes) {
      const Float weights = Exp(Load<Float>(scores + p) - peak);
      Store(weights, scores + p);
      totals += weights;
    }
    const float keep = Exp(Splat(partial[kPeak] - peak))[0];
    partial[kTotal] = partial[kTotal] * keep + Reduce<float>(totals, [](auto a, auto b) { return a + b; });
    partial[kPeak] = peak;
    return keep;
  }

  // Adds kVectors of columns from `first` on. Only a single vector may reach past the row's end.
  template <int kVectors>
  static void Weigh(const std::byte* values, int64_t width, int64_t count, int64_t first, const Scores& weights,
                    const float* keep, float* partials) {
    const int64_t left = kVectors > 1 ? kLanes : width - first, ahead = kPositionBlock * width * kSize;
    Float sums[kHeads][kVectors] = {};
    values += first * kSize;
    for (int64_t p = 0; p < count; ++p, values += width * kSize) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * kSize % 64 == 0) Prefetch(values + ahead + v * kLanes * kSize);
        const Float value = LoadFloats(kType, values + v * kLanes * kSize, left);
        MOE_FUSE_UNROLL
        for (int h = 0; h < kHeads; ++h) sums[h][v] = Fma(value, Splat(weights[h][p]), sums[h][v]);
      }
    }
    MOE_FUSE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = partials + h * (kSums + width) + kSums + first + v * kLanes;
        const Float sum = Fma(LoadUpTo(to, left), Splat(keep[h]), sums[h][v]);
        StoreFloats(Type::kFloat32, sum, reinterpret_cast<std::byte*>(to), left);
      }
    }
  }

  static void Run(const AttentionJob& job, int64_t head, const Sight& block, const float* queries, int64_t stride,
                  float* partials) {
    const int64_t count = block.end - block.begin, width = job.value_width;
    alignas(64) Scores scores;
    float keep[kHeads];
    Score(KeyRow(job, head, block.begin), job.width, count, queries, stride, scores);
    for (int h = 0; h < kHeads; ++h) {
      for (int64_t p = block.gaps ? 0 : count; p < kPositionBlock; ++p) {
        if (!Sees(block, block.begin + p)) scores[h][p] = -kInfinity;
      }
      keep[h] = Exponentiate(scores[h], count, partials + h * (kSums + width));
    }
    constexpr int kWide = kRegisters / 8;
    const std::byte* values = ValueRow(job, head, block.begin);
    int64_t first = 0;
    for (; first + kWide * kLanes <= width; first += kWide * kLanes)
      Weigh<kWide>(values, width, count, first, scores, keep, partials);
    for (; first < width; first += kLanes) Weigh<1>(values, width, count, first, scores, keep, partials);
  }
};

template <Type kType>
void AttendBlocks(const AttentionJob& job, int64_t head, const Sight& part, const float* queries, int64_t stride,
                  float* partials) {
  for (int64_t position = part.begin; position < part.end; position += kPositionBlock) {
    const Sight block = {position, Min(position + kPositionBlock, part.end), part.gaps};
    for (int64_t h = 0, left = job.Group(); left > 0; left = job.Group() - h) {
      const auto step = left >= 4   ? SegmentStep<kType, 4>::Run
                        : left >= 2 ? SegmentStep<kType, 2>::Run
                                    : SegmentStep<kType, 1>::Run;
      step(job, head, block, queries + h * stride, stride, partials + h * (kSums + job.value_width));
      h += left >= 4 ? 4 : left >= 2 ? 2 : 1;
    }
  }
}

inline void AttendSegment(const AttentionJob& job, int64_t token, int64_t cached_head, const Sight& part,
                          float* partials) {
  const int64_t group = job.Group(), stride = CeilDiv(job.width, kLanes) * kLanes;
  std::byte* scratch = ThreadScratch(group * stride * sizeof(float));
  std::memset(scratch, 0, group * stride * sizeof(float));
  for (int64_t h = 0; h < group; ++h) {
    const float* query = job.query + (token * job.heads + cached_head * group + h) * job.width;
    Rotate(job, token, query, job.scale, Type::kFloat32, scratch + h * stride * sizeof(float));
    partials[h * (kSums + job.value_width) + kPeak] = kLowest;
  }
  const auto attend = job.cache_type == Type::kFloat16 ? AttendBlocks<Type::kFloat16> : AttendBlocks<Type::kFloat32>;
  const int64_t head = token / job.tokens * job.cached_heads + cached_head;
  attend(job, head, part, reinterpret_cast<const float*>(scratch), stride, partials);
}

}  // namespace
}  // namespace moe_fuse
