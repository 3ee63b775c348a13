// Picks the fastest means that a block's weights, its height and the level allow.
#pragma once

#include "simd/block_product.h"

namespace moe_fuse {

#if defined(MOE_FUSE_BASE)
extern const Level MOE_FUSE_BASE;
#endif

namespace {

// False where `compute` allows no rounding, or where this level has no instructions of its own that gain by it.
inline bool MultiplyRounded([[maybe_unused]] const MatmulJob& job, [[maybe_unused]] RowBlock& block) {
#if defined(MOE_FUSE_X86) || defined(MOE_FUSE_BYTE_DOT)
  const GroupedMatmul& op = job.op;
  [[maybe_unused]] const bool is_bf16 =
      op.compute == Compute::kBf16 && op.weight_layout == Layout::kPanels && job.weights.type == Type::kBfloat16;
#if defined(MOE_FUSE_BF16_DOT)
  if (is_bf16) return MultiplyFrom<InPlace<Bfloat16Pairs>>(job, block), true;
#else
  const bool allows_integers = op.compute == Compute::kInt8 || op.compute == Compute::kInt16;
  if (allows_integers && op.bits && op.weight_layout != Layout::kFp8Panels && HasRegularBlocks(op)) {
#if defined(MOE_FUSE_X86)
    if (op.compute == Compute::kInt16) return MultiplyFrom<InPlace<Int8AsWords>>(job, block), true;
#endif
    const auto multiply = op.weight_layout == Layout::kMxfp4Panels ? MultiplyFrom<InPlace<Fp4Codes>>
                          : op.bits == 8                           ? MultiplyFrom<InPlace<Int8Codes>>
                                                                   : MultiplyFrom<InPlace<Int4Codes>>;
    return multiply(job, block), true;
  }
#if defined(MOE_FUSE_X86)
  // Converting the weights costs as much as it saves on about this many rows.
  constexpr int kBreakEvenRows = 13;
  if (is_bf16 && block.rows > kBreakEvenRows) return MultiplyFrom<Bfloat16AsWords>(job, block), true;
#endif
#endif
#endif
  return false;
}

#if defined(MOE_FUSE_BASE)
inline void Multiply(const MatmulJob& job, RowBlock& block) {
  if (!MultiplyRounded(job, block)) MOE_FUSE_BASE.multiply(job, block);
}
#else
template <class Codes>
void MultiplyQuantised(const MatmulJob& job, RowBlock& block) {
  // Decoding in registers is repeated for every tile, so it suits a few rows only.
  constexpr int kFewRows = FitsRegisters(4, 1) ? 4 : 2;
  if (HasRegularBlocks(job.op) && block.rows <= 2 * kFewRows) return MultiplyFrom<InPlace<Codes>, kFewRows>(job, block);
  MultiplyFrom<Dequantised<Codes>>(job, block);
}

// One row by plain float32 weights, which it would not repay to transpose: a router's gate, when decoding.
inline void MultiplyPlainRow(const MatmulJob& job, RowBlock& block) {
  const int64_t depth = job.op.in_features;
  auto* x = reinterpret_cast<RowChunk*>(ThreadScratch(CeilDiv(depth, kChunk) * sizeof(RowChunk)));
  GatherRows<Float32Weights>(job, block, kMinGroup, x);
  for (int strip; (strip = block.next_strip.fetch_add(1, std::memory_order_relaxed)) < job.strips;) {
    StripRow sums;
    const Patch patch = {block.expert, strip, block.first_row, 1, &sums};
    StartFromBias(job, patch);
    for (int column = 0; column < kStripWidth; column += 4) {
      const PanelRows rows = RowsOfPanel(job.op, block.expert, strip, column / kPanelWidth);
      const float* weights[4];
      for (int i = 0; i < 4; ++i) {  // columns past the edge repeat the last, and are never stored
        const int64_t row = rows.first + Min<int64_t>(column % kPanelWidth + i, rows.count - 1);
        weights[i] = reinterpret_cast<const float*>(job.weights.data) + row * depth;
      }
      Float products[4] = {};
      for (int64_t k = 0; k < depth; k += kLanes) {
        const Float input = Load<Float>(x[k / kChunk].values + k % kChunk * sizeof(float));
        MOE_FUSE_UNROLL
        for (int i = 0; i < 4; ++i) {
          Prefetch(reinterpret_cast<const std::byte*>(weights[i] + k) + 4 * depth * sizeof(float));
          products[i] = Fma(LoadUpTo(weights[i] + k, depth - k), input, products[i]);
        }
      }
      Store(Load<Vector<float, 4>>(sums.columns + column) + SumLanes(products), sums.columns + column);
    }
    ActivateAndStore(job, patch);
  }
}

inline void Multiply(const MatmulJob& job, RowBlock& block) {
  const Type type = job.weights.type;
  if (MultiplyRounded(job, block)) return;
  switch (job.op.weight_layout) {
    case Layout::kPlain:
      return type == Type::kFloat32 && block.rows == 1 ? MultiplyPlainRow(job, block)
                                                       : MultiplyFrom<Transposed>(job, block);
    case Layout::kFp8Panels:
      return MultiplyQuantised<Fp8AsFloats>(job, block);
    case Layout::kMxfp4Panels:
      return MultiplyQuantised<Fp4AsFloats>(job, block);
    case Layout::kPanels:
      if (job.op.bits == 8) return MultiplyQuantised<CodesAsFloats<8>>(job, block);
      if (job.op.bits == 4) return MultiplyQuantised<CodesAsFloats<4>>(job, block);
      if (type == Type::kBfloat16) return MultiplyFrom<InPlace<Bfloat16Weights>>(job, block);
      if (type == Type::kFloat16) return MultiplyFrom<InPlace<Float16Weights>>(job, block);
      return MultiplyFrom<InPlace<Float32Weights>>(job, block);
  }
}
#endif

}  // namespace
}  // namespace moe_fuse
