// Attention for a prompt. Each query has a lane, so the cache needs no transposing and no sum crosses lanes.
#pragma once

#include "simd/cache.h"
#include "simd/products.h"

namespace moe_fuse {
namespace {

// Four rows of sums take half of the registers.
constexpr int kQueryVectors = kRegisters / 8, kQueryBlock = kQueryVectors * kLanes;

// One number for each query of a block.
struct ByQuery {
  Float vectors[kQueryVectors];
  float& operator[](int64_t query) { return reinterpret_cast<float*>(vectors)[query]; }
};

// c[m] = c[m] * keep + the sum over k of a[m * row_stride + k * depth_stride] * b[k]. With no `keep`, c is not read.
[[gnu::noinline]] inline void MultiplyQueries(const float* a, int64_t row_stride, int64_t depth_stride, int64_t rows,
                                              int64_t depth, const ByQuery* b, const ByQuery* keep, ByQuery* c) {
  constexpr int kRows = 4;
  for (int64_t m = 0; m < rows; m += kRows) {
    Float sums[kRows][kQueryVectors];
    const float* from[kRows];
    MOE_FUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      from[r] = a + Min(m + r, rows - 1) * row_stride;  // rows past the edge repeat the last, and are never stored
      MOE_FUSE_UNROLL
      for (int v = 0; v < kQueryVectors; ++v) sums[r][v] = Float{};
    }
    for (int64_t k = 0; k < depth; ++k) {
      MOE_FUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Float factor = Splat(from[r][k * depth_stride]);
        MOE_FUSE_UNROLL
        for (int v = 0; v < kQueryVectors; ++v) sums[r][v] = AddProducts(sums[r][v], b[k].vectors[v], factor);
      }
    }
    MOE_FUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (m + r >= rows) break;
      MOE_FUSE_UNROLL
      for (int v = 0; v < kQueryVectors; ++v) {
        Float& sum = c[m + r].vectors[v];
        sum = keep ? Fma(sum, keep->vectors[v], sums[r][v]) : sums[r][v];
      }
    }
  }
}

// The queries of one cached head, from `first` on. They are counted by token, then by head within the group.
class QueryBlock {
 public:
  QueryBlock(const AttentionJob& job, int64_t head, int64_t first)
      : job_(job), head_(head), first_(first), count_(Min<int64_t>(kQueryBlock, job.tokens * job.Group() - first)) {
    const int64_t rows = job.width + job.value_width + kPositionBlock;
    const int64_t floats = kPositionBlock * Max(job.width, job.value_width);
    queries_ = reinterpret_cast<ByQuery*>(ThreadScratch(rows * sizeof(ByQuery) + floats * sizeof(float)));
    sums_ = queries_ + job.width;
    scores_ = sums_ + job.value_width;
    widened_ = reinterpret_cast<float*>(queries_ + rows);
    std::memset(queries_, 0, (job.width + job.value_width) * sizeof(ByQuery));
  }

  void Run() {
    Start();
    for (int64_t position = any_.begin; position < any_.end; position += kPositionBlock) {
      const int64_t count = Min<int64_t>(kPositionBlock, any_.end - position);
      const float* keys = AsFloats(KeyRow(job_, head_, position), count * job_.width);
      MultiplyQueries(keys, job_.width, 1, count, job_.width, queries_, nullptr, scores_);
      if (position < all_.begin || position + count > all_.end) Hide(position, count);
      const ByQuery keep = Exponentiate(count);
      const float* values = AsFloats(ValueRow(job_, head_, position), count * job_.value_width);
      MultiplyQueries(values, 1, job_.value_width, job_.value_width, count, scores_, &keep, sums_);
    }
    for (int64_t q = 0; q < count_; ++q) {
      float* y = job_.y + (Token(q) * job_.heads + Head(q)) * job_.value_width;
      const float factor = total_[q] == 0 ? 0 : 1 / total_[q];
      for (int64_t i = 0; i < job_.value_width; ++i) y[i] = sums_[i][q] * factor;
    }
  }

 private:
  int64_t Token(int64_t q) const { return head_ / job_.cached_heads * job_.tokens + (first_ + q) / job_.Group(); }
  int64_t Head(int64_t q) const { return head_ % job_.cached_heads * job_.Group() + (first_ + q) % job_.Group(); }

  void Start() {
    any_ = {job_.positions, 0, nullptr};
    all_ = {0, job_.positions, nullptr};
    for (int64_t q = 0; q < count_; ++q) {
      const float* query = job_.query + (Token(q) * job_.heads + Head(q)) * job_.width;
      Rotate(job_, Token(q), query, job_.scale, Type::kFloat32, reinterpret_cast<std::byte*>(widened_));
      for (int64_t i = 0; i < job_.width; ++i) queries_[i][q] = widened_[i];
      peak_[q] = job_.sinks ? job_.sinks[Head(q)] : kLowest;
      total_[q] = job_.sinks ? 1 : 0;
      const Sight& sight = job_.sights[Token(q)];
      if (sight.begin < sight.end) any_ = {Min(any_.begin, sight.begin), Max(any_.end, sight.end), nullptr};
      all_ = {Max(all_.begin, sight.begin), sight.gaps ? 0 : Min(all_.end, sight.end), nullptr};
    }
  }

  const float* AsFloats(const std::byte* rows, int64_t count) {
    if (job_.cache_type == Type::kFloat32) return reinterpret_cast<const float*>(rows);
    Widen(job_.cache_type, rows, count, widened_);
    return widened_;
  }

  void Hide(int64_t position, int64_t count) {
    ByQuery begins = {}, ends = {};
    for (int64_t q = 0; q < count_; ++q) {
      const Sight sight = job_.sights[Token(q)];
      begins[q] = static_cast<float>(sight.begin - position);
      ends[q] = static_cast<float>(sight.end - position);
      for (int64_t i = 0; sight.gaps && i < count; ++i) {
        if (!Sees(sight, position + i)) scores_[i][q] = -kInfinity;
      }
    }
    for (int v = 0; v < kQueryVectors; ++v) {
      for (int64_t i = 0; i < count; ++i) {
        const Float offset = Splat(static_cast<float>(i)), hidden = Splat(-kInfinity);
        Float& score = scores_[i].vectors[v];
        score = offset < begins.vectors[v] ? hidden : offset < ends.vectors[v] ? score : hidden;
      }
    }
  }

  // Turns the scores into weights under the new peak, and returns what that leaves of the earlier weights.
  ByQuery Exponentiate(int64_t count) {
    ByQuery keep;
    for (int v = 0; v < kQueryVectors; ++v) {
      Float peak = peak_.vectors[v], total = {};
      for (int64_t i = 0; i < count; ++i) peak = Max(peak, scores_[i].vectors[v]);
      for (int64_t i = 0; i < count; ++i) total += scores_[i].vectors[v] = Exp(scores_[i].vectors[v] - peak);
      keep.vectors[v] = Exp(peak_.vectors[v] - peak);
      total_.vectors[v] = Fma(total_.vectors[v], keep.vectors[v], total);
      peak_.vectors[v] = peak;
    }
    return keep;
  }

  const AttentionJob& job_;
  const int64_t head_, first_, count_;
  ByQuery *queries_, *sums_, *scores_;
  float* widened_;
  ByQuery peak_ = {}, total_ = {};
  Sight any_ = {}, all_ = {};  // the positions that some query sees, and those that every query does
};

inline void AttendBlock(const AttentionJob& job, int64_t head, int64_t first) { QueryBlock(job, head, first).Run(); }

}  // namespace
}  // namespace moe_fuse
