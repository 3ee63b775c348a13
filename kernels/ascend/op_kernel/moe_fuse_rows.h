// Arithmetic along the rows of a float32 matrix in UB. A repeat is a row, so one instruction serves every token.
#pragma once

#include "moe_fuse_common.h"

namespace moe_fuse {

// Makes each later row of a table from the first, adding `step` per row.
template <typename T>
__aicore__ inline void RepeatFirstRow(const LocalTensor<T>& table, const Extent& extent, T step) {
  T added = 0;
  for (uint32_t row = 1; row < extent.rows; ++row) {
    added += step;
    Adds(table[row * extent.pitch], table, added, extent.pitch);
  }
  PipeBarrier<PIPE_V>();
}

// For at most 255 rows of at most 512 columns.
class RowMath {
 public:
  __aicore__ inline explicit RowMath(uint32_t rows)
      : totals_(NewBuffer<float>(rows)), blocks_(NewBuffer<float>(RoundUp(rows, kBlockLanes) * kBlockLanes)) {}

  __aicore__ inline void Softmax(const LocalTensor<float>& x, const Extent& extent) {
    Reduce<Step::kMax>(x, extent);
    ApplyTotals<Step::kMax>(x, extent);
    Exp(x, x, extent.Lanes());
    PipeBarrier<PIPE_V>();
    Reduce<Step::kSum>(x, extent);
    ApplyTotals<Step::kSum>(x, extent);
  }

  // x /= max(sum(x) + epsilon, min_sum)
  __aicore__ inline void Normalize(const LocalTensor<float>& x, const Extent& extent, float epsilon, float min_sum) {
    Reduce<Step::kSum>(x, extent);
    Adds(totals_, totals_, epsilon, extent.rows);
    PipeBarrier<PIPE_V>();
    Maxs(totals_, totals_, min_sum, extent.rows);
    PipeBarrier<PIPE_V>();
    ApplyTotals<Step::kSum>(x, extent);
  }

 private:
  enum class Step { kMax, kSum };  // A maximum is subtracted from its row, and a sum divides it.

  // A repeat covers 64 columns, so longer rows are reduced in parts.
  template <Step step>
  __aicore__ inline void Reduce(const LocalTensor<float>& x, const Extent& extent) {
    ReducePart<step>(totals_, x, extent, 0);
    for (uint32_t column = kRepeatLanes; column < extent.columns; column += kRepeatLanes) {
      ReducePart<step>(blocks_, x, extent, column);
      if constexpr (step == Step::kMax) {
        Max(totals_, totals_, blocks_, extent.rows);
      } else {
        Add(totals_, totals_, blocks_, extent.rows);
      }
      PipeBarrier<PIPE_V>();
    }
  }

  template <Step step>
  __aicore__ inline void ReducePart(const LocalTensor<float>& to, const LocalTensor<float>& x, const Extent& extent,
                                    uint32_t column) {
    const int32_t mask = Smaller(kRepeatLanes, extent.columns - column);
    const int32_t row_blocks = extent.pitch / kBlockLanes;
    if constexpr (step == Step::kMax) {
      WholeReduceMax(to, x[column], mask, extent.rows, 1, 1, row_blocks, ReduceOrder::ORDER_ONLY_VALUE);
    } else {
      WholeReduceSum(to, x[column], mask, extent.rows, 1, 1, row_blocks);
    }
    PipeBarrier<PIPE_V>();
  }

  // Each total fills a block, which a block stride of 0 then shows to its whole row.
  template <Step step>
  __aicore__ inline void ApplyTotals(const LocalTensor<float>& x, const Extent& extent) {
    Brcb(blocks_, totals_, static_cast<uint8_t>(DivideUp(extent.rows, kBlockLanes)), BrcbRepeatParams(1, kBlockLanes));
    PipeBarrier<PIPE_V>();
    const uint8_t rows = static_cast<uint8_t>(extent.rows);
    const uint8_t row_blocks = static_cast<uint8_t>(extent.pitch / kBlockLanes);
    const BinaryRepeatParams strides(1, 1, 0, row_blocks, row_blocks, 1);
    for (uint32_t column = 0; column < extent.columns; column += kRepeatLanes) {
      const uint64_t mask = Smaller(kRepeatLanes, extent.columns - column);
      if constexpr (step == Step::kMax) {
        Sub(x[column], x[column], blocks_, mask, rows, strides);
      } else {
        Div(x[column], x[column], blocks_, mask, rows, strides);
      }
    }
    PipeBarrier<PIPE_V>();
  }

  LocalTensor<float> totals_;
  LocalTensor<float> blocks_;
};

}  // namespace moe_fuse
