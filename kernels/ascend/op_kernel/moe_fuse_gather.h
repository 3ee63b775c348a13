// Copies each token to its sorted rows, scaled by its mixing weight if one is given.
#pragma once

#include "moe_fuse_tiles.h"

namespace moe_fuse {

// Reads the tokens that a tile's rows hold.
template <typename T>
class TokenReader {
 public:
  __aicore__ inline TokenReader(const MoeFuseGatherTiling& tiling, GM_ADDR x, GM_ADDR order)
      : tiling_(tiling), x_(Global<T>(x)), order_(Global<int32_t>(order)) {}

  __aicore__ inline uint32_t ChoiceOf(uint32_t row) const { return Confine(order_.GetValue(row), 0, tiling_.rows - 1); }

  template <typename Queue>
  __aicore__ inline LocalTensor<T> Read(const Tile& tile, Queue& queue) const {
    const LocalTensor<T> tokens = queue.template AllocTensor<T>();
    for (uint32_t row = 0; row < tile.extent.rows; ++row) {
      const uint32_t token = ChoiceOf(tile.row + row) / tiling_.k;
      Load(tokens[row * tile.extent.pitch], x_[tile.StartInRow(token, tiling_.columns)], OneRow(tile.extent.columns));
    }
    queue.EnQue(tokens);
    return queue.template DeQue<T>();
  }

 private:
  const MoeFuseGatherTiling& tiling_;
  GlobalTensor<T> x_;
  GlobalTensor<int32_t> order_;
};

// From the load pipe straight to the store pipe.
template <typename T>
class PlainGather {
 public:
  __aicore__ inline PlainGather(const MoeFuseGatherTiling& tiling, const TokenReader<T>& reader, GM_ADDR y)
      : reader_(reader), y_(Global<T>(y)), row_length_(tiling.columns) {
    InitQueue<T>(queue_, TileLanes(tiling));
  }

  __aicore__ inline void Process(const Tile& tile) {
    LocalTensor<T> tokens = reader_.Read(tile, queue_);
    Store(y_[tile.Start(row_length_)], tokens, tile.extent, row_length_ - tile.extent.columns);
    queue_.FreeTensor(tokens);
  }

 private:
  const TokenReader<T>& reader_;
  GlobalTensor<T> y_;
  uint32_t row_length_;
  TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue_;
};

template <typename T>
class ScaledGather {
 public:
  __aicore__ inline ScaledGather(const MoeFuseGatherTiling& tiling, const TokenReader<T>& reader, GM_ADDR mix,
                                 GM_ADDR y)
      : reader_(reader),
        mix_(Global<float>(mix)),
        writer_(y, tiling.columns, TileLanes(tiling)),
        wide_(NewBuffer<float>(TileLanes(tiling))) {
    InitQueue<T>(queue_, TileLanes(tiling));
  }

  __aicore__ inline void Process(const Tile& tile) {
    LocalTensor<T> tokens = reader_.Read(tile, queue_);
    Convert(wide_, tokens, tile.extent.Lanes());
    queue_.FreeTensor(tokens);
    for (uint32_t row = 0; row < tile.extent.rows; ++row) {
      const LocalTensor<float> token = wide_[row * tile.extent.pitch];
      Muls(token, token, mix_.GetValue(reader_.ChoiceOf(tile.row + row)), tile.extent.columns);
    }
    PipeBarrier<PIPE_V>();
    writer_.Write(tile, wide_);
  }

 private:
  const TokenReader<T>& reader_;
  GlobalTensor<float> mix_;
  TileWriter<T> writer_;
  LocalTensor<float> wide_;
  TQue<TPosition::VECIN, 1> queue_;
};

}  // namespace moe_fuse
