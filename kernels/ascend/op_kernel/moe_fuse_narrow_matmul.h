// One product per expert, with weights that stay quantised in global memory.
//
// This is a vector core's code. It widens a tile of weights into its own part of the workspace, small enough to stay in
// L2, and asks its cube for the product. An expert with a single row, as in decoding, would pay more for that round
// trip than for the arithmetic, so the vector core multiplies it itself and reads nothing but the codes and scales.
#pragma once

#include "moe_fuse_codes.h"
#include "moe_fuse_cube.h"

namespace moe_fuse {

template <typename In, typename Out>
using RequestedCube = Matmul<Operand<In>, Operand<In, true>, Operand<Out>, Operand<float>, CFG_MDL>;

template <typename In, typename Out>
class NarrowProduct {
 public:
  __aicore__ inline NarrowProduct(const MoeFuseNarrowMatmulTiling& tiling, RequestedCube<In, Out>& cube,
                                  const Operands<In, Out>& operands, GM_ADDR codes, GM_ADDR scales, GM_ADDR workspace)
      : tiling_(tiling),
        cube_(cube),
        operands_(operands),
        widener_(tiling, codes, scales),
        tile_(Global<In>(workspace)[static_cast<uint64_t>(GetBlockIdx()) * tiling.tile_pitch]),
        row_(NewBuffer<float>(tiling.piece_lanes)),
        parts_(NewBuffer<float>(kStripColumns * kRepeatLanes)),
        totals_(NewBuffer<float>(kStripColumns)),
        sums_(NewBuffer<float>(kRowColumns)) {
    InitQueue<float>(in_queue_, tiling.piece_lanes);
    InitQueue<float>(out_queue_, tiling.piece_lanes);
  }

  __aicore__ inline void Run(GM_ADDR offsets) {
    Panels panels(Global<int32_t>(offsets), tiling_.experts, tiling_.rows);
    Schedule schedule(panels, DivideUp(tiling_.columns, kStripColumns), kVectorCoresPerCube * GetBlockNum());
    for (Panel panel; panels.Next(panel);) {
      const bool is_row = panel.Height() == 1;
      Tiles tiles(schedule.Take(panel), is_row ? kRowColumns : tiling_.cube.baseN, tiling_.columns);
      for (Range columns; tiles.Next(columns);) {
        if (is_row) {
          MultiplyRow(panel, columns);
        } else {
          WidenTile(panel.expert, columns);
          PipeBarrier<PIPE_ALL>();
          operands_.template Multiply<true>(cube_, tiling_, panel, columns, tile_);
          PipeBarrier<PIPE_ALL>();
        }
      }
    }
    cube_.End();
  }

 private:
  static constexpr uint32_t kVectorCoresPerCube = 2;
  static constexpr uint32_t kRowColumns = 1024;  // For which a single row is read once.

  // Only a row that is longer than a piece has several parts.
  __aicore__ inline uint32_t DepthAt(uint32_t start) const {
    return Smaller(tiling_.piece_lanes, tiling_.padded_depth - start);
  }

  __aicore__ inline uint32_t PieceRows() const { return tiling_.piece_lanes / DepthAt(0); }

  __aicore__ inline void WidenTile(uint32_t expert, Range columns) {
    for (uint32_t row = columns.begin; row < columns.end; row += PieceRows()) {
      for (uint32_t start = 0; start < tiling_.depth; start += tiling_.piece_lanes) {
        const Piece piece = {expert, row, Smaller(PieceRows(), columns.end - row), start, DepthAt(start)};
        const Extent extent = {piece.rows, Smaller(piece.depth, tiling_.depth - start), piece.depth};
        const uint64_t place = static_cast<uint64_t>(row - columns.begin) * tiling_.depth + start;
        Write(tile_[place], widener_.Widen(piece), extent);
      }
    }
  }

  __aicore__ inline void MultiplyRow(const Panel& panel, Range columns) {
    const uint64_t row = panel.rows.begin;
    const uint32_t count = columns.end - columns.begin;
    Duplicate(sums_, 0.0f, kRowColumns);
    PipeBarrier<PIPE_V>();
    if (tiling_.cube.isBias) {
      Read(sums_, operands_.bias[static_cast<uint64_t>(panel.expert) * tiling_.columns + columns.begin], count);
    }
    for (uint32_t start = 0; start < tiling_.depth; start += tiling_.piece_lanes) {
      Duplicate(row_, 0.0f, DepthAt(start));
      PipeBarrier<PIPE_V>();
      Read(row_, operands_.x[row * tiling_.depth + start], Smaller(DepthAt(start), tiling_.depth - start));
      for (uint32_t column = columns.begin; column < columns.end; column += kStripColumns) {
        const Piece strip = {panel.expert, column, Smaller(kStripColumns, columns.end - column), start, DepthAt(start)};
        AddProducts(sums_[column - columns.begin], strip);
      }
    }
    Write(operands_.y[row * tiling_.columns + columns.begin], sums_, {1, count, RoundUp(count, kStripColumns)});
  }

  // A row of products is summed in two steps: each repeat, and then those sums.
  __aicore__ inline void AddProducts(const LocalTensor<float>& sums, const Piece& strip) {
    const uint32_t repeats = strip.depth / kRepeatLanes;
    for (uint32_t done = 0; done < strip.rows; done += PieceRows()) {
      const uint32_t rows = Smaller(PieceRows(), strip.rows - done);
      const LocalTensor<float>& values =
          widener_.Widen({strip.expert, strip.row + done, rows, strip.start, strip.depth});
      for (uint32_t row = 0; row < rows; ++row) {
        Mul(values[row * strip.depth], values[row * strip.depth], row_, strip.depth);
      }
      PipeBarrier<PIPE_V>();
      for (uint32_t row = 0; row < rows; ++row) {
        WholeReduceSum(parts_[(done + row) * kRepeatLanes], values[row * strip.depth], kRepeatLanes, repeats, 1, 1,
                       kBlockLanes);
      }
      PipeBarrier<PIPE_V>();
    }
    WholeReduceSum(totals_, parts_, repeats, strip.rows, 1, 1, kBlockLanes);
    PipeBarrier<PIPE_V>();
    Add(sums, sums, totals_, strip.rows);
    PipeBarrier<PIPE_V>();
  }

  // Leaves the lanes after `count` as they are.
  template <typename T>
  __aicore__ inline void Read(const LocalTensor<float>& to, const GlobalTensor<T>& from, uint32_t count) {
    LocalTensor<T> stored = in_queue_.AllocTensor<T>();
    Load(stored, from, OneRow(count));
    in_queue_.EnQue(stored);
    stored = in_queue_.DeQue<T>();
    if constexpr (IsSameType<T, float>::value) {
      Muls(to, stored, 1.0f, count);
      PipeBarrier<PIPE_V>();
    } else {
      Convert(to, stored, count);
    }
    in_queue_.FreeTensor(stored);
  }

  template <typename T>
  __aicore__ inline void Write(const GlobalTensor<T>& to, const LocalTensor<float>& values, const Extent& extent) {
    LocalTensor<T> stored = out_queue_.AllocTensor<T>();
    Convert(stored, values, extent.Lanes());
    out_queue_.EnQue(stored);
    stored = out_queue_.DeQue<T>();
    Store(to, stored, extent);
    out_queue_.FreeTensor(stored);
  }

  const MoeFuseNarrowMatmulTiling& tiling_;
  RequestedCube<In, Out>& cube_;
  Operands<In, Out> operands_;
  Widener widener_;
  GlobalTensor<In> tile_;
  LocalTensor<float> row_;
  LocalTensor<float> parts_;
  LocalTensor<float> totals_;
  LocalTensor<float> sums_;
  TQue<TPosition::VECIN, 1> in_queue_;
  TQue<TPosition::VECOUT, 1> out_queue_;
};

}  // namespace moe_fuse
