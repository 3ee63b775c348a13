// Sums each token's k sorted rows, in float32 and in the order of its choices.
#pragma once

#include "moe_fuse_tiles.h"

namespace moe_fuse {

template <typename T>
class Combiner {
 public:
  __aicore__ inline Combiner(const MoeFuseCombineTiling& tiling, GM_ADDR rows, GM_ADDR inverse, GM_ADDR mix, GM_ADDR y)
      : tiling_(tiling),
        rows_(Global<T>(rows)),
        inverse_(Global<int32_t>(inverse)),
        mix_(Global<float>(mix)),
        writer_(y, tiling.columns, TileLanes(tiling)),
        terms_(NewBuffer<float>(TileLanes(tiling) * tiling.k)),
        sums_(NewBuffer<float>(TileLanes(tiling))) {
    InitQueue<T>(queue_, TileLanes(tiling) * tiling.k);
  }

  __aicore__ inline void Process(const Tile& tile) {
    ReadTerms(tile);
    const Extent& extent = tile.extent;
    Duplicate(sums_, 0.0f, extent.Lanes());
    PipeBarrier<PIPE_V>();
    for (uint32_t j = 0; j < tiling_.k; ++j) {
      for (uint32_t token = 0; token < extent.rows; ++token) {
        const uint32_t term = token * tiling_.k + j;
        const float weight = tiling_.has_mix ? mix_.GetValue(tile.row * tiling_.k + term) : 1.0f;
        Axpy(sums_[token * extent.pitch], terms_[term * extent.pitch], weight, extent.columns);
      }
      PipeBarrier<PIPE_V>();
    }
    writer_.Write(tile, sums_);
  }

 private:
  // All of the tile's rows are requested at once, so that a single token waits for memory once and not k times.
  __aicore__ inline void ReadTerms(const Tile& tile) {
    const uint32_t terms = tile.extent.rows * tiling_.k;
    const uint32_t last_row = tiling_.rows * tiling_.k - 1;
    LocalTensor<T> narrow = queue_.AllocTensor<T>();
    for (uint32_t term = 0; term < terms; ++term) {
      const uint32_t row = Confine(inverse_.GetValue(tile.row * tiling_.k + term), 0, last_row);
      Load(narrow[term * tile.extent.pitch], rows_[tile.StartInRow(row, tiling_.columns)], OneRow(tile.extent.columns));
    }
    queue_.EnQue(narrow);
    narrow = queue_.DeQue<T>();
    Convert(terms_, narrow, terms * tile.extent.pitch);
    queue_.FreeTensor(narrow);
  }

  const MoeFuseCombineTiling& tiling_;
  GlobalTensor<T> rows_;
  GlobalTensor<int32_t> inverse_;
  GlobalTensor<float> mix_;
  TileWriter<T> writer_;
  LocalTensor<float> terms_;
  LocalTensor<float> sums_;
  TQue<TPosition::VECIN, 1> queue_;
};

}  // namespace moe_fuse
