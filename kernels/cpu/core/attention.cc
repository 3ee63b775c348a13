// CachedAttention: checks the node, extends the cache, and shares the queries or the positions among threads.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/level.h"

namespace moe_fuse {
namespace {

// With this many queries for each cached head, it pays to give each a lane.
constexpr int64_t kManyQueries = 24;
// With fewer, the positions are cut into segments, so that more threads than heads have work.
constexpr int64_t kSegment = 512;
constexpr int64_t kMaxHeadWidth = 4096;

void CheckCache(const char* name, const Tensor& cache, const AttentionJob& job, int64_t capacity, int64_t width) {
  RequireTensor(name, cache, job.cache_type, {job.batch, job.cached_heads, capacity, width});
  Require(cache.shape[2] >= job.positions - job.tokens, "the cache is shorter than the mask says that the past is");
}

AttentionJob CheckedJob(const CachedAttention& op, const Host& host) {
  const Tensor query = host.Input(op.kQuery), key = host.Input(op.kKey), value = host.Input(op.kValue);
  const Tensor visible = host.Input(op.kVisible), cos = host.Input(op.kCos), sin = host.Input(op.kSin);
  const Tensor sinks = host.Input(op.kSinks);
  RequireTensor("query", query, Type::kFloat32, {kAnyExtent, kAnyExtent, kAnyExtent, kAnyExtent});
  const int64_t batch = query.shape[0], tokens = query.shape[1], heads = query.shape[2], width = query.shape[3];
  RequireExtent("the batch", batch);
  RequireExtent("the number of tokens", tokens);
  RequireExtent("the number of heads", heads);
  RequireExtent("the width of a head", width, kMaxHeadWidth);
  RequireTensor("key", key, Type::kFloat32, {batch, tokens, kAnyExtent, width});
  const int64_t cached_heads = key.shape[2];
  Require(cached_heads > 0 && heads % cached_heads == 0, "the heads of query are no multiple of those of key");
  RequireTensor("value", value, Type::kFloat32, {batch, tokens, cached_heads, kAnyExtent});
  RequireExtent("the width of a value", value.shape[3], kMaxHeadWidth);
  RequireTensor("visible", visible, Type::kBool, {batch, 1, tokens, kAnyExtent});
  Require(visible.shape[3] >= tokens, "visible has fewer positions than tokens");
  if (cos || sin) {
    Require(width % 2 == 0, "a head of odd width cannot be rotated");
    RequireTensor("cos", cos, Type::kFloat32, {batch, tokens, width});
    RequireTensor("sin", sin, Type::kFloat32, cos.shape);
  }
  if (sinks) RequireTensor("sinks", sinks, Type::kFloat32, {heads});
  Require(op.window >= 0, "window is negative");
  return {.query = query.As<float>(),
          .key = key.As<float>(),
          .value = value.As<float>(),
          .cos = cos.As<float>(),
          .sin = sin.As<float>(),
          .sinks = sinks.As<float>(),
          .scale = op.scale,
          .batch = batch,
          .tokens = tokens,
          .positions = visible.shape[3],
          .heads = heads,
          .cached_heads = cached_heads,
          .width = width,
          .value_width = value.shape[3]};
}

// A caller that binds one buffer to the input and the output gets no copy.
std::byte* CarryOver(Host& host, int output, const Tensor& past, int64_t capacity) {
  const int64_t heads = past.shape[0] * past.shape[1], row_bytes = past.shape[3] * SizeOf(past.type);
  auto* present =
      static_cast<std::byte*>(host.Output(output, past.type, {past.shape[0], past.shape[1], capacity, past.shape[3]}));
  const int64_t bytes = past.shape[2] * row_bytes;
  if (present != past.data && bytes > 0) {
    host.ParallelFor(heads, [&](int64_t head) {
      std::memcpy(present + head * capacity * row_bytes, past.As<std::byte>() + head * bytes, bytes);
    });
  }
  return present;
}

std::vector<Sight> FindSights(const AttentionJob& job, const uint8_t* visible, int64_t window) {
  std::vector<Sight> sights(job.batch * job.tokens);
  for (int64_t token = 0; token < std::ssize(sights); ++token, visible += job.positions) {
    const int64_t own = job.positions - job.tokens + token % job.tokens;
    int64_t begin = window ? std::max<int64_t>(0, own + 1 - window) : 0, end = job.positions;
    while (begin < end && !visible[begin]) ++begin;
    while (begin < end && !visible[end - 1]) --end;
    sights[token] = {begin, end, std::memchr(visible + begin, 0, end - begin) ? visible : nullptr};
  }
  return sights;
}

void AttendByQueries(const Level& level, const AttentionJob& job, Host& host) {
  const int64_t blocks = CeilDiv(job.tokens * job.Group(), level.rows.query_block);
  std::atomic<int64_t> next = 0;
  const int64_t count = job.batch * job.cached_heads * blocks;
  host.ParallelFor(std::min<int64_t>(host.Threads(), count), [&](int64_t) {
    // Later tokens see more, so they go first.
    for (int64_t task = next++; task < count; task = next++)
      level.rows.attend_block(job, task / blocks, (blocks - 1 - task % blocks) * level.rows.query_block);
  });
}

// Joins the segments' results for one query. They lie `stride` floats apart.
void Merge(const AttentionJob& job, const float* partials, int64_t segments, int64_t stride, int64_t head, float* y) {
  float peak = job.sinks ? job.sinks[head] : std::numeric_limits<float>::lowest();
  for (int64_t s = 0; s < segments; ++s) peak = std::max(peak, partials[s * stride + kPeak]);
  float total = job.sinks ? std::exp(job.sinks[head] - peak) : 0;
  for (int64_t s = 0; s < segments; ++s)
    total += std::exp(partials[s * stride + kPeak] - peak) * partials[s * stride + kTotal];
  std::fill_n(y, job.value_width, 0.f);
  for (int64_t s = 0; s < segments && total != 0; ++s, partials += stride) {
    const float share = std::exp(partials[kPeak] - peak) / total;
    for (int64_t i = 0; i < job.value_width; ++i) y[i] += share * partials[kSums + i];
  }
}

void AttendByPositions(const Level& level, const AttentionJob& job, Host& host) {
  const int64_t tokens = job.batch * job.tokens, group = job.Group(), size = kSums + job.value_width;
  int64_t longest = 1;
  for (int64_t token = 0; token < tokens; ++token)
    longest = std::max(longest, job.sights[token].end - job.sights[token].begin);
  const int64_t segments = CeilDiv(longest, kSegment), length = CeilDiv(longest, segments);
  const int64_t count = tokens * job.cached_heads * segments;
  std::vector<float> partials(count * group * size);
  host.ParallelFor(count, [&](int64_t task) {
    const int64_t token = task / segments / job.cached_heads;
    Sight part = job.sights[token];
    part.begin += task % segments * length;
    part.end = std::min(part.end, part.begin + length);
    level.rows.attend_segment(job, token, task / segments % job.cached_heads, part, &partials[task * group * size]);
  });
  for (int64_t query = 0; query < tokens * job.heads; ++query) {
    const float* first = &partials[(query / group * segments * group + query % group) * size];
    Merge(job, first, segments, group * size, query % job.heads, job.y + query * job.value_width);
  }
}

}  // namespace

void CachedAttention::Run(const Level& level, Host& host) const {
  AttentionJob job = CheckedJob(*this, host);
  const Tensor keys = host.Input(kPastKeys), values = host.Input(kPastValues);
  job.cache_type = keys.type == Type::kFloat16 ? Type::kFloat16 : Type::kFloat32;
  CheckCache("past_keys", keys, job, kAnyExtent, job.width);
  CheckCache("past_values", values, job, keys.shape[2], job.value_width);
  job.capacity = std::max(keys.shape[2], job.positions);
  job.y = static_cast<float*>(host.Output(0, Type::kFloat32, {job.batch, job.tokens, job.heads, job.value_width}));
  job.keys = CarryOver(host, 1, keys, job.capacity);
  job.values = CarryOver(host, 2, values, job.capacity);
  const std::vector<Sight> sights = FindSights(job, host.Input(kVisible).As<uint8_t>(), window);
  job.sights = sights.data();

  const int64_t heads = job.batch * job.cached_heads;
  if (job.tokens * job.Group() >= kManyQueries && job.tokens > 1) {
    host.ParallelFor(heads, [&](int64_t head) { level.rows.extend_cache(job, head); });
    AttendByQueries(level, job, host);
  } else {
    for (int64_t head = 0; head < heads; ++head) level.rows.extend_cache(job, head);
    AttendByPositions(level, job, host);
  }
}

}  // namespace moe_fuse
