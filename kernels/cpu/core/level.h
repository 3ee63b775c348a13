// The boundary between the operators, which check and share out the work, and the SIMD code that does it.
#pragma once

#include <atomic>
#include <span>

#include "core/operators.h"

namespace moe_fuse {

// A strip is a pair of panels: the columns that are multiplied, activated and stored together.
constexpr int kPanelWidth = 16;
constexpr int kStripWidth = 2 * kPanelWidth;
// A span is the neighbouring strips that a thread takes at a time: this many, unless there is little work.
// For a few rows it takes a multiple, which shrinks with the work that is left.
constexpr int kSpanStrips = 4;

// One of a GroupedMatmul's inputs that is laid out in panels.
struct Panels {
  const std::byte* data = nullptr;
  Type type = Type::kAny;
  int64_t panel_bytes = 0;
};

// What decides the shapes of docs/weight-layouts.md.
struct PanelFormat {
  int64_t experts, strips, in_features, bits, block_size;
  Layout layout = Layout::kPanels;
};

void RequirePanels(const PanelFormat& format, const Tensor& weights, const Tensor& scales, const Tensor& zero_points);

// A checked GroupedMatmul. Optional inputs that were left out are null.
struct MatmulJob {
  GroupedMatmul op;
  Type type;  // of x and y
  const std::byte* x;
  std::byte* y;
  const int32_t* order;
  const float* mix;
  const float* bias;
  Panels weights, scales, zero_points;  // plain weights have no panel_bytes
  int strips;                           // per expert
  int span_strips;
  int threads;          // at most
  bool streams_output;  // y is whole, aligned cache lines of float32, and too large to stay in cache
};

// Consecutive rows of one expert. Any number of threads multiply it, each taking the next span that is left.
struct alignas(64) RowBlock {
  int64_t expert = 0;
  int64_t first_row = 0;
  int rows = 0;
  std::atomic<int> next_strip = 0;
  std::atomic<int> helpers = 0;  // the threads that have joined the first
};

// A checked MoECombine.
struct CombineJob {
  Type type;  // of rows and y
  const std::byte* rows;
  std::byte* y;
  const int32_t* inverse;
  const float* mix;
  int64_t k;
  int64_t width;
};

// A row of floats, or one float for a whole row.
struct Operand {
  const float* first;
  bool repeats;
};

// The positions that a token sees: from `begin` up to `end`, but for those where `gaps`, if there is one, is 0.
struct Sight {
  int64_t begin, end;
  const uint8_t* gaps;
};

// A checked CachedAttention. Optional inputs that were left out are null.
struct AttentionJob {
  const float *query, *key, *value, *cos, *sin, *sinks;
  float scale;
  int64_t batch, tokens, positions, heads, cached_heads, width, value_width;
  Type cache_type = Type::kAny;
  int64_t capacity = 0;  // the positions that the cache has room for
  std::byte *keys = nullptr, *values = nullptr;
  float* y = nullptr;
  const Sight* sights = nullptr;  // for each token of the batch

  // The heads of the query that share a cached one.
  [[gnu::always_inline]] int64_t Group() const { return heads / cached_heads; }
};

// The floats that a segment of positions gives one query: its highest score, the total of the weights
// exp(score - peak), and then the weighted sums of the values. They start as zeros.
enum Partial { kPeak, kTotal, kSums };

// What is not a product of matrices. Levels with one width of vector share it.
struct RowKernels {
  void (*widen)(Type type, const std::byte* from, int64_t count, float* to);
  void (*combine)(const CombineJob& job, int64_t token);
  void (*add_or_multiply)(bool multiplies, Operand a, Operand b, int64_t width, float* y);
  void (*rms_norm)(const float* x, int64_t width, float epsilon, float* y);
  // A `head` is a cached one, counted through the batch; a `cached_head` is counted within the token.
  void (*extend_cache)(const AttentionJob& job, int64_t head);
  int query_block;
  void (*attend_block)(const AttentionJob& job, int64_t head, int64_t first_query);
  void (*attend_segment)(const AttentionJob& job, int64_t token, int64_t cached_head, const Sight& part,
                         float* partials);
};

// simd/level.cc, compiled for one instruction set.
struct Level {
  const char* name;
  void (*multiply)(const MatmulJob& job, RowBlock& block);
  const RowKernels& rows;
};

// The levels that this CPU can run, best first.
std::span<const Level* const> SupportedLevels();

// The level that the environment variable MOE_FUSE_CPU names, or else the best. Throws if the CPU lacks it.
const Level& ChooseLevel();

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

// Memory of the calling thread, aligned to a cache line and valid until that thread asks again.
std::byte* ThreadScratch(size_t bytes);

}  // namespace moe_fuse
