// GroupedMatmul: checks the node, cuts the experts' rows into blocks, and shares them among threads.
#include <algorithm>

#include "core/level.h"

namespace moe_fuse {
namespace {

// Each block streams its expert's weights once, so blocks should be tall. But each strip rereads the block's rows,
// so they should stay in cache.
constexpr int64_t kMaxBlockRows = 192;

// Wide spans read memory faster, but even one token should have work for every thread.
constexpr int64_t kFewestSpans = 32;

// An output of this size would only push rows and weights out of the cache.
constexpr int64_t kStreamedBytes = 4 << 20;

// Returns the number of experts.
int64_t CheckOffsets(const Tensor& offsets, int64_t rows) {
  RequireTensor("offsets", offsets, Type::kInt32, {kAnyExtent});
  const int64_t experts = offsets.shape[0] - 1;
  RequireExtent("the number of experts", experts);
  const int32_t* first = offsets.As<int32_t>();
  Require(first[0] == 0 && first[experts] == rows && std::is_sorted(first, first + experts + 1),
          "offsets do not rise from 0 to the number of rows");
  return experts;
}

// Returns the number of rows.
int64_t CheckRows(const GroupedMatmul& op, const Tensor& x, const Tensor& order, const Tensor& mix) {
  RequireFloatTensor("x", x, {kAnyExtent, op.in_features});
  if (!order) {
    Require(!mix, "mix needs order");
    return x.shape[0];
  }
  RequireExtent("k", op.k);
  Require(x.shape[0] <= std::numeric_limits<int32_t>::max(), "x has too many rows");
  const int64_t rows = x.shape[0] * op.k;
  RequireTensor("order", order, Type::kInt32, {rows});
  RequireIndices("order", order, rows);
  if (mix) RequireTensor("mix", mix, Type::kFloat32, {x.shape[0], op.k});
  return rows;
}

Panels ViewPanels(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.As<std::byte>(), tensor.type, tensor.shape[2] * kPanelWidth * tensor.shape[4] * SizeOf(tensor.type)};
}

void SetWeights(const Host& host, int64_t experts, MatmulJob& job) {
  const GroupedMatmul& op = job.op;
  const Tensor weights = host.Input(op.kWeights), scales = host.Input(op.kScales), zeros = host.Input(op.kZeroPoints);
  if (op.weight_layout == Layout::kPlain) {
    Require(!op.bits && !scales && !zeros, "plain weights cannot be quantised");
    RequireFloatTensor("weights", weights, {experts, op.out_features * (op.gated ? 2 : 1), op.in_features});
    job.weights = {weights.As<std::byte>(), weights.type};
    return;
  }
  RequirePanels({experts, job.strips, op.in_features, op.bits, op.block_size, op.weight_layout}, weights, scales,
                zeros);
  job.weights = ViewPanels(weights);
  job.scales = ViewPanels(scales);
  job.zero_points = ViewPanels(zeros);
}

// The cuts depend on the plan alone, never on the threads, so neither do the bits of the result.
std::vector<RowBlock> CutIntoBlocks(const int32_t* offsets, int64_t experts) {
  int64_t count = 0;
  for (int64_t e = 0; e < experts; ++e) count += CeilDiv(offsets[e + 1] - offsets[e], kMaxBlockRows);
  std::vector<RowBlock> blocks(count);
  auto block = blocks.begin();
  for (int64_t e = 0; e < experts; ++e) {
    const int64_t rows = offsets[e + 1] - offsets[e], parts = CeilDiv(rows, kMaxBlockRows);
    for (int64_t part = 0; part < parts; ++part, ++block) {
      block->expert = e;
      block->first_row = offsets[e] + rows * part / parts;
      block->rows = static_cast<int>(rows * (part + 1) / parts - rows * part / parts);
    }
  }
  return blocks;
}

// The block with the most work left for each of its threads, or null.
RowBlock* JoinBusiestBlock(std::vector<RowBlock>& blocks, int strips) {
  RowBlock* busiest = nullptr;
  int64_t most = 0;
  for (RowBlock& block : blocks) {
    const int64_t left = int64_t{block.rows} * (strips - block.next_strip.load(std::memory_order_relaxed));
    const int64_t share = left > 0 ? CeilDiv(left, 1 + block.helpers.load(std::memory_order_relaxed)) : 0;
    if (share > most) {
      most = share;
      busiest = &block;
    }
  }
  if (busiest) busiest->helpers.fetch_add(1, std::memory_order_relaxed);
  return busiest;
}

// A thread has a block to itself for as long as there are fresh ones, since that prepares each row once and reads
// weights in order. Then it joins the others in theirs, so that all finish within a span of each other.
void MultiplyBlocks(const Level& level, const MatmulJob& job, std::vector<RowBlock>& blocks, Host& host) {
  std::atomic<size_t> next_block = 0;
  host.ParallelFor(std::min<int64_t>(job.threads, blocks.size() * CeilDiv(job.strips, job.span_strips)), [&](int64_t) {
    for (size_t fresh = next_block++; fresh < blocks.size(); fresh = next_block++) level.multiply(job, blocks[fresh]);
    while (RowBlock* block = JoinBusiestBlock(blocks, job.strips)) level.multiply(job, *block);
  });
}

}  // namespace

void RequirePanels(const PanelFormat& format, const Tensor& weights, const Tensor& scales, const Tensor& zero_points) {
  const auto panels = [&](int64_t inputs_per_step, int64_t depth) {
    return Shape{format.experts, 2 * format.strips, CeilDiv(format.in_features, inputs_per_step), kPanelWidth, depth};
  };
  if (format.layout != Layout::kPanels) {
    Require(format.bits == (format.layout == Layout::kFp8Panels ? 8 : 4), "bits does not suit weight_layout");
    Require(!zero_points, "floating-point codes have no zero_points");
  }
  if (format.bits) {
    Require(format.bits == 4 || format.bits == 8, "bits is not 0, 4 or 8");
    RequireExtent("block_size", format.block_size);
    RequireTensor("weights", weights, Type::kUint8, panels(32 / format.bits, 4));
    if (format.layout == Layout::kMxfp4Panels && scales.type == Type::kUint8) {
      RequireTensor("scales", scales, Type::kUint8, panels(format.block_size, 1));
    } else {
      RequireFloatTensor("scales", scales, panels(format.block_size, 1));
    }
    if (zero_points) RequireTensor("zero_points", zero_points, Type::kUint8, scales.shape);
  } else {
    Require(!scales && !zero_points, "scales and zero_points need bits");
    const int64_t depth = weights.type == Type::kBfloat16 ? 2 : 1;
    RequireFloatTensor("weights", weights, panels(depth, depth));
  }
}

void GroupedMatmul::Run(const Level& level, Host& host) const {
  RequireExtent("in_features", in_features);
  RequireExtent("out_features", out_features);
  const Tensor x = host.Input(kX), offsets = host.Input(kOffsets), order = host.Input(kOrder);
  const Tensor mix = host.Input(kMix), bias = host.Input(kBias);
  const int64_t rows = CheckRows(*this, x, order, mix), experts = CheckOffsets(offsets, rows);
  if (bias) RequireTensor("bias", bias, Type::kFloat32, {experts, out_features * (gated ? 2 : 1)});

  MatmulJob job{};
  job.op = *this;
  job.type = x.type;
  job.x = x.As<std::byte>();
  job.order = order.As<int32_t>();
  job.mix = mix.As<float>();
  job.bias = bias.As<float>();
  job.strips = static_cast<int>(CeilDiv(out_features, gated ? kPanelWidth : kStripWidth));
  SetWeights(host, experts, job);
  job.y = static_cast<std::byte*>(host.Output(0, x.type, {rows, out_features}));
  job.streams_output = x.type == Type::kFloat32 && rows * out_features * SizeOf(x.type) >= kStreamedBytes &&
                       out_features % kPanelWidth == 0 && reinterpret_cast<uintptr_t>(job.y) % 64 == 0;

  std::vector<RowBlock> blocks = CutIntoBlocks(offsets.As<int32_t>(), experts);
  job.span_strips = kSpanStrips;
  job.threads = host.Threads();
  const int64_t spans = std::max<int64_t>(kFewestSpans, 2 * job.threads);
  while (job.span_strips > 1 && std::ssize(blocks) * job.strips < spans * job.span_strips) job.span_strips /= 2;
  MultiplyBlocks(level, job, blocks, host);
}

}  // namespace moe_fuse
