// Widens quantised weights to float32 in UB, a piece at a time.
#pragma once

#include "moe_fuse_common.h"

namespace moe_fuse {

// Some whole rows of an expert's matrix, or a part of one. Either way its codes and its scales are contiguous.
struct Piece {
  uint64_t expert;
  uint32_t row;
  uint32_t rows;
  uint32_t start;  // In the row. This and `depth` are whole repeats.
  uint32_t depth;
};

class Widener {
 public:
  __aicore__ inline Widener(const MoeFuseNarrowMatmulTiling& tiling, GM_ADDR codes, GM_ADDR scales)
      : tiling_(tiling),
        codes_(Global<int8_t>(codes)),
        scales_(Global<bfloat16_t>(scales)),
        halves_(NewBuffer<half>(tiling.piece_lanes)),
        values_(NewBuffer<float>(tiling.piece_lanes)),
        factors_(NewBuffer<float>(kMostBlocks)),
        term_(NewBuffer<float>(kMostBlocks)),
        spread_(NewBuffer<float>(kMostBlocks * kBlockLanes)) {
    InitQueue<int8_t>(code_queue_, tiling.piece_lanes);
    InitQueue<bfloat16_t>(scale_queue_, kMostBlocks);
  }

  // The result has rows of `piece.depth` values, and lasts until the next call.
  __aicore__ inline const LocalTensor<float>& Widen(const Piece& piece) {
    const uint32_t lanes = piece.rows * piece.depth;
    const uint32_t blocks = lanes / tiling_.block_size;
    LoadCodes(piece, lanes);
    if (tiling_.has_zero_points) {
      LoadPlane(factors_, piece, tiling_.scale_terms, blocks);
      ApplyFactors<false>(blocks);
    }
    LoadPlane(factors_, piece, 0, blocks);
    for (uint32_t plane = 1; plane < tiling_.scale_terms; ++plane) {
      LoadPlane(term_, piece, plane, blocks);
      Add(factors_, factors_, term_, blocks);
      PipeBarrier<PIPE_V>();
    }
    ApplyFactors<true>(blocks);
    return values_;
  }

 private:
  static constexpr uint32_t kMostBlocks = 256;  // A block is a repeat, and the tiling keeps them under 255.

  // The place of the piece's first value in one of a tensor's matrices.
  __aicore__ inline uint64_t Start(const Piece& piece, uint64_t matrix) const {
    return (matrix * tiling_.columns + piece.row) * tiling_.padded_depth + piece.start;
  }

  __aicore__ inline void LoadCodes(const Piece& piece, uint32_t lanes) {
    const uint32_t per_byte = 8 / tiling_.bits;
    LocalTensor<int8_t> codes = code_queue_.AllocTensor<int8_t>();
    Load(codes, codes_[Start(piece, piece.expert) / per_byte], OneRow(lanes / per_byte));
    code_queue_.EnQue(codes);
    codes = code_queue_.DeQue<int8_t>();
    if (per_byte == 1) {
      Cast(halves_, codes, RoundMode::CAST_NONE, lanes);
    } else {
      Cast(halves_, codes.ReinterpretCast<int4b_t>(), RoundMode::CAST_NONE, lanes);
    }
    PipeBarrier<PIPE_V>();
    code_queue_.FreeTensor(codes);
    Convert(values_, halves_, lanes);
  }

  __aicore__ inline void LoadPlane(const LocalTensor<float>& to, const Piece& piece, uint32_t plane, uint32_t blocks) {
    const uint64_t matrix = piece.expert * (tiling_.scale_terms + tiling_.has_zero_points) + plane;
    LocalTensor<bfloat16_t> narrow = scale_queue_.AllocTensor<bfloat16_t>();
    Load(narrow, scales_[Start(piece, matrix) / tiling_.block_size], OneRow(blocks));
    scale_queue_.EnQue(narrow);
    narrow = scale_queue_.DeQue<bfloat16_t>();
    Convert(to, narrow, blocks);
    scale_queue_.FreeTensor(narrow);
  }

  // Each factor fills 32 bytes, which a block stride of 0 then shows to all the values that it belongs to.
  template <bool multiplies>
  __aicore__ inline void ApplyFactors(uint32_t blocks) {
    Brcb(spread_, factors_, static_cast<uint8_t>(DivideUp(blocks, kBlockLanes)), BrcbRepeatParams(1, kBlockLanes));
    PipeBarrier<PIPE_V>();
    const uint8_t step = static_cast<uint8_t>(tiling_.block_size / kBlockLanes);
    const BinaryRepeatParams strides(1, 1, 0, step, step, 1);
    const uint64_t mask = tiling_.block_size;
    if constexpr (multiplies) {
      Mul(values_, values_, spread_, mask, static_cast<uint8_t>(blocks), strides);
    } else {
      Sub(values_, values_, spread_, mask, static_cast<uint8_t>(blocks), strides);
    }
    PipeBarrier<PIPE_V>();
  }

  const MoeFuseNarrowMatmulTiling& tiling_;
  GlobalTensor<int8_t> codes_;
  GlobalTensor<bfloat16_t> scales_;
  LocalTensor<half> halves_;
  LocalTensor<float> values_;
  LocalTensor<float> factors_;
  LocalTensor<float> term_;
  LocalTensor<float> spread_;
  TQue<TPosition::VECIN, 1> code_queue_;
  TQue<TPosition::VECIN, 1> scale_queue_;
};

}  // namespace moe_fuse
