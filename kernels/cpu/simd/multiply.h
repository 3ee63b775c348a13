// Multiplies a block of rows, strip by strip, by the fastest means that its weights and its height allow.
#pragma once

#include "simd/activations.h"
#include "simd/weights.h"

namespace moe_fuse {
namespace {

inline void StartFromBias(const MatmulJob& job, const RowBlock& block, int strip, StripRow* sums) {
  StripRow bias = {};
  for (int panel = 0; job.bias && panel < 2; ++panel) {
    const PanelRows rows = RowsOfPanel(job.op, block.expert, strip, panel);
    for (int i = 0; i < rows.count; ++i) bias.columns[panel * kPanelWidth + i] = job.bias[rows.first + i];
  }
  for (int row = 0; row < block.rows; ++row) {
    MOE_FUSE_UNROLL
    for (int i = 0; i < kStripWidth; i += kLanes) Store(Load<Float>(bias.columns + i), sums[row].columns + i);
  }
}

inline void ActivateAndStore(const MatmulJob& job, const RowBlock& block, int strip, const StripRow* sums) {
  const GroupedMatmul op = job.op;  // copies, so that stores cannot alias them
  const Type type = job.type;
  const int64_t width = op.gated ? kPanelWidth : kStripWidth, count = Min(width, op.out_features - strip * width);
  for (int row = 0, rows = block.rows; row < rows; ++row) {
    std::byte* y = job.y + ((block.first_row + row) * op.out_features + strip * width) * SizeOf(type);
    for (int i = 0; i < count; i += kLanes) {
      const float* gate = sums[row].columns + i;
      const Float value = op.gated ? ActivateGated(op, Load<Float>(gate), Load<Float>(gate + kPanelWidth))
                                   : Activate(op, Load<Float>(gate));
      StoreFloats(type, value, y + i * SizeOf(type), count - i);
    }
  }
}

template <class Source, int kMaxRows = kTileRows>
void MultiplyFrom(const MatmulJob& job, RowBlock& block) {
  using Dot = typename Source::Dot;
  const auto take_strip = [&] { return block.next_strip.fetch_add(1, std::memory_order_relaxed); };
  const int depth = static_cast<int>(job.op.in_features), group_size = Source::GroupSize(job.op);
  const size_t row_bytes = sizeof(StripRow) + CeilDiv(depth, kChunk) * sizeof(RowChunk);
  auto* scratch = reinterpret_cast<WeightScratch*>(ThreadScratch(sizeof(WeightScratch) + block.rows * row_bytes));
  auto* sums = reinterpret_cast<StripRow*>(scratch + 1);
  auto* rows = reinterpret_cast<RowChunk*>(sums + block.rows);

  GatherRows<Dot::kEncoding>(job, block, group_size, rows);
  for (int strip = take_strip(); strip < job.strips; strip = take_strip()) {
    StartFromBias(job, block, strip, sums);
    for (int first = 0; first < depth; first += kChunk) {
      const ChunkPlace place = {block.expert, strip, first, Min(kChunk, depth - first)};
      const WeightChunk chunk = Source::Read(job, place, group_size, *scratch);
      MultiplyChunk<Dot, kMaxRows>(chunk, rows + first / kChunk * block.rows, block.rows, sums);
    }
    ActivateAndStore(job, block, strip, sums);
  }
}

template <int kBits>
void MultiplyQuantised(const MatmulJob& job, RowBlock& block) {
  if (!HasRegularBlocks(job.op)) return MultiplyFrom<Dequantised<kBits>>(job, block);
#if defined(MOE_FUSE_X86) || defined(MOE_FUSE_BYTE_DOT)
  if (job.op.compute == Compute::kInt8) {
    return MultiplyFrom<InPlace<std::conditional_t<kBits == 8, Int8Codes, Int4Codes>>>(job, block);
  }
#endif
  // Decoding in registers is repeated for every tile, so it suits a few rows only.
  constexpr int kFewRows = kTileRows < 4 ? kTileRows : 4;
  if (block.rows <= 2 * kFewRows) return MultiplyFrom<InPlace<CodesAsFloats<kBits>>, kFewRows>(job, block);
  MultiplyFrom<Dequantised<kBits>>(job, block);
}

inline void MultiplyBfloat16(const MatmulJob& job, RowBlock& block) {
#if defined(MOE_FUSE_BF16_DOT)
  if (job.op.compute == Compute::kBf16) return MultiplyFrom<InPlace<Bfloat16Pairs>>(job, block);
#elif defined(MOE_FUSE_X86)
  // Converting the weights costs as much as it saves on about this many rows.
  constexpr int kBreakEvenRows = 12;
  if (job.op.compute == Compute::kBf16 && block.rows > kBreakEvenRows) return MultiplyFrom<Bfloat16AsWords>(job, block);
#endif
  MultiplyFrom<InPlace<Bfloat16Weights>>(job, block);
}

inline void Multiply(const MatmulJob& job, RowBlock& block) {
  if (job.op.weight_layout == Layout::kPlain) return MultiplyFrom<Transposed>(job, block);
  if (job.op.bits == 8) return MultiplyQuantised<8>(job, block);
  if (job.op.bits == 4) return MultiplyQuantised<4>(job, block);
  if (job.weights.type == Type::kBfloat16) return MultiplyBfloat16(job, block);
  if (job.weights.type == Type::kFloat16) return MultiplyFrom<InPlace<Float16Weights>>(job, block);
  MultiplyFrom<InPlace<Float32Weights>>(job, block);
}

}  // namespace
}  // namespace moe_fuse
