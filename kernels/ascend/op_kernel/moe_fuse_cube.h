// Gives the cube a panel's rows and a tile of weights.
#pragma once

#include "lib/matmul_intf.h"
#include "moe_fuse_schedule.h"

namespace moe_fuse {

template <typename T, bool transposed = false>
using Operand = MatmulType<TPosition::GM, CubeFormat::ND, T, transposed>;

// Cuts a core's strips into tiles of even width, and gives the columns of each.
class Tiles {
 public:
  __aicore__ inline Tiles(Range strips, uint32_t widest, uint32_t columns)
      : strips_(strips), left_(DivideUp(strips.end - strips.begin, widest / kStripColumns)), columns_(columns) {}

  __aicore__ inline bool Next(Range& columns) {
    if (left_ == 0) {
      return false;
    }
    columns.begin = strips_.begin * kStripColumns;
    strips_.begin += DivideUp(strips_.end - strips_.begin, left_--);
    columns.end = Smaller(strips_.begin * kStripColumns, columns_);
    return true;
  }

 private:
  Range strips_;
  uint32_t left_;
  uint32_t columns_;
};

template <typename In, typename Out>
struct Operands {
  __aicore__ inline Operands(GM_ADDR rows, GM_ADDR biases, GM_ADDR results)
      : x(Global<In>(rows)), bias(Global<float>(biases)), y(Global<Out>(results)) {}

  // `weights` holds a row for each of `columns`. It is still in L2 when the panel's next rows need it.
  template <bool waits, typename Cube, typename Tiling>
  __aicore__ inline void Multiply(Cube& cube, const Tiling& tiling, const Panel& panel, Range columns,
                                  const GlobalTensor<In>& weights) const {
    const uint32_t tile_rows = tiling.cube.baseM;
    for (uint64_t row = panel.rows.begin; row < panel.rows.end; row += tile_rows) {
      cube.SetOrgShape(tiling.rows, tiling.columns, tiling.depth);
      cube.SetSingleShape(Smaller(tile_rows, panel.rows.end - row), columns.end - columns.begin, tiling.depth);
      cube.SetTensorA(x[row * tiling.depth], false);
      cube.SetTensorB(weights, true);
      if (tiling.cube.isBias) {
        cube.SetBias(bias[static_cast<uint64_t>(panel.expert) * tiling.columns + columns.begin]);
      }
      cube.template IterateAll<waits>(y[row * tiling.columns + columns.begin], 0);
    }
  }

  GlobalTensor<In> x;
  GlobalTensor<float> bias;
  GlobalTensor<Out> y;
};

}  // namespace moe_fuse
