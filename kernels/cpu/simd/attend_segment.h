// Attention for one token, which waits for memory: the cache is read once, for all the heads that share it.
#pragma once

#include "simd/cache.h"

namespace moe_fuse {
namespace {

// Fetches the next block's keys and values while this one is worked on. It takes four runs of lines in turn, since a
// core reads faster from several pages at once.
struct NextBlock {
  const std::byte *keys, *values;
  int64_t key_half, value_half;  // bytes
  int64_t done = 0;

  MOE_FUSE_INLINE void Fetch() {
    if (done >= key_half) return;
    PrefetchNear(keys + done);
    PrefetchNear(values + done);
    PrefetchNear(keys + key_half + done);
    PrefetchNear(values + value_half + done);
    done += 64;
  }
};

// kHeads queries of one token, on one block of positions.
template <Type kType, int kHeads>
struct SegmentStep {
  using Scores = float[kHeads][kPositionBlock];
  static constexpr int64_t kSize = SizeOf(kType);
  // Four sums at a time hide the latency of the products, and share the steps that add up their lanes.
  static constexpr int kRows = 4;

  // `queries` are padded with zeros to whole vectors, and lie `stride` floats apart.
  static void Score(const std::byte* keys, int64_t width, int64_t count, const float* queries, int64_t stride,
                    Scores& scores, NextBlock& ahead) {
    const int64_t whole = width / kLanes * kLanes;
    NextBlock next = ahead;
    for (int64_t p = 0; p < count; p += kRows) {
      Float sums[kHeads][kRows] = {};
      const std::byte* rows[kRows];
      MOE_FUSE_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = keys + Min(p + r, count - 1) * width * kSize;
      const auto add = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
        MOE_FUSE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Float key = LoadFloats(kType, rows[r] + i * kSize, left);
          MOE_FUSE_UNROLL
          for (int h = 0; h < kHeads; ++h) sums[h][r] = Fma(key, Load<Float>(queries + h * stride + i), sums[h][r]);
        }
      };
      for (int64_t i = 0; i < whole; i += kLanes) {
        if (i * kSize % 64 == 0) next.Fetch();
        add(i, kLanes);
      }
      if (whole < width) add(whole, width - whole);
      MOE_FUSE_UNROLL
      for (int h = 0; h < kHeads; ++h) Store(SumLanes(sums[h]), scores[h] + p);
    }
    ahead = next;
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
                    const float* keep, float* partials, NextBlock& ahead) {
    const int64_t left = kVectors > 1 ? kLanes : width - first;
    NextBlock next = ahead;
    Float sums[kHeads][kVectors] = {};
    values += first * kSize;
    for (int64_t p = 0; p < count; ++p, values += width * kSize) {
      if (p * kVectors * kLanes * kSize % 256 == 0) next.Fetch();
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Float value = LoadFloats(kType, values + v * kLanes * kSize, left);
        MOE_FUSE_UNROLL
        for (int h = 0; h < kHeads; ++h) sums[h][v] = Fma(value, Splat(weights[h][p]), sums[h][v]);
      }
    }
    ahead = next;
    MOE_FUSE_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = partials + h * (kSums + width) + kSums + first + v * kLanes;
        const Float sum = Fma(LoadUpTo(to, left), Splat(keep[h]), sums[h][v]);
        StoreUpTo(sum, to, left);
      }
    }
  }

  static void Run(const AttentionJob& job, int64_t head, const Sight& block, const float* queries, int64_t stride,
                  float* partials, NextBlock& next) {
    const int64_t count = block.end - block.begin, width = job.value_width;
    alignas(64) Scores scores;
    float keep[kHeads];
    Score(KeyRow(job, head, block.begin), job.width, count, queries, stride, scores, next);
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
      Weigh<kWide>(values, width, count, first, scores, keep, partials, next);
    for (; first < width; first += kLanes) Weigh<1>(values, width, count, first, scores, keep, partials, next);
  }
};

template <Type kType>
void AttendBlocks(const AttentionJob& job, int64_t head, const Sight& part, const float* queries, int64_t stride,
                  float* partials) {
  for (int64_t position = part.begin; position < part.end; position += kPositionBlock) {
    const Sight block = {position, Min(position + kPositionBlock, part.end), part.gaps};
    constexpr int64_t kHalf = kPositionBlock / 2 * SizeOf(kType);
    NextBlock next = {KeyRow(job, head, block.end), ValueRow(job, head, block.end), kHalf * job.width,
                      kHalf * job.value_width};
    for (int64_t h = 0, left = job.Group(); left > 0; left = job.Group() - h) {
      const auto step = left >= 4   ? SegmentStep<kType, 4>::Run
                        : left >= 2 ? SegmentStep<kType, 2>::Run
                                    : SegmentStep<kType, 1>::Run;
      step(job, head, block, queries + h * stride, stride, partials + h * (kSums + job.value_width), next);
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
