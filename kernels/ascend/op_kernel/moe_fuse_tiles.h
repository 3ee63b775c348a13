// Deals the tiles of an output matrix to the vector cores.
#pragma once

#include "moe_fuse_common.h"

namespace moe_fuse {

constexpr uint32_t kPitchUnit = 16;  // A whole number of blocks in every float type.

struct Tile {
  uint32_t row;
  uint32_t column;
  Extent extent;

  // Where the tile starts in a matrix with rows of this length.
  __aicore__ inline uint64_t Start(uint32_t row_length) const { return StartInRow(row, row_length); }
  __aicore__ inline uint64_t StartInRow(uint64_t other_row, uint32_t row_length) const {
    return other_row * row_length + column;
  }
};

template <typename Tiling>
__aicore__ inline uint32_t TileLanes(const Tiling& tiling) {
  return tiling.tile_rows * tiling.tile_columns;
}

template <typename Tiling, typename Kernel>
__aicore__ inline void ProcessOwnTiles(const Tiling& tiling, Kernel& kernel) {
  const uint32_t across = DivideUp(tiling.columns, tiling.tile_columns);
  const Range own = OwnShare(DivideUp(tiling.rows, tiling.tile_rows) * across);
  for (uint32_t index = own.begin; index < own.end; ++index) {
    const uint32_t row = index / across * tiling.tile_rows;
    const uint32_t column = index % across * tiling.tile_columns;
    const uint32_t rows = Smaller(tiling.tile_rows, tiling.rows - row);
    const uint32_t columns = Smaller(tiling.tile_columns, tiling.columns - column);
    kernel.Process(Tile{row, column, {rows, columns, RoundUp(columns, kPitchUnit)}});
  }
}

// Narrows a tile of float32 results and writes it, while the next tile is computed.
template <typename T>
class TileWriter {
 public:
  __aicore__ inline TileWriter(GM_ADDR matrix, uint32_t row_length, uint32_t lanes)
      : matrix_(Global<T>(matrix)), row_length_(row_length) {
    InitQueue<T>(queue_, lanes);
  }

  __aicore__ inline void Write(const Tile& tile, const LocalTensor<float>& values) {
    LocalTensor<T> narrow = queue_.AllocTensor<T>();
    Convert(narrow, values, tile.extent.Lanes());
    queue_.EnQue(narrow);
    narrow = queue_.DeQue<T>();
    Store(matrix_[tile.Start(row_length_)], narrow, tile.extent, row_length_ - tile.extent.columns);
    queue_.FreeTensor(narrow);
  }

 private:
  GlobalTensor<T> matrix_;
  uint32_t row_length_;
  TQue<TPosition::VECOUT, 1> queue_;
};

}  // namespace moe_fuse
