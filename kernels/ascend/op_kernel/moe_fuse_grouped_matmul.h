// One product per expert over its own rows, all in one launch on the cube cores.
#pragma once

#include "lib/matmul_intf.h"
#include "moe_fuse_schedule.h"

namespace moe_fuse {

template <typename In, typename Out>
class GroupedProduct {
 public:
  __aicore__ inline GroupedProduct(const MoeFuseGroupedMatmulTiling& tiling, GM_ADDR x, GM_ADDR weights, GM_ADDR bias,
                                   GM_ADDR y)
      : tiling_(tiling),
        x_(Global<In>(x)),
        weights_(Global<In>(weights)),
        bias_(Global<float>(bias)),
        y_(Global<Out>(y)) {
    cube_.SetSubBlockIdx(0);
    cube_.Init(&tiling.cube, GetTPipePtr());
  }

  __aicore__ inline void Run(GM_ADDR offsets) {
    Panels panels(Global<int32_t>(offsets), tiling_.experts, tiling_.rows);
    Schedule schedule(panels, DivideUp(tiling_.columns, kStripColumns));
    for (Panel panel; panels.Next(panel);) {
      MultiplyStrips(panel, schedule.Take(panel));
    }
    cube_.End();
  }

 private:
  template <typename T, bool transposed = false>
  using Operand = MatmulType<TPosition::GM, CubeFormat::ND, T, transposed>;

  // Cuts the strips into tiles of even width. Rows are the inner loop, so a tile's weights are still in L2 for the
  // next.
  __aicore__ inline void MultiplyStrips(const Panel& panel, Range strips) {
    const uint32_t tile_rows = tiling_.cube.baseM;
    const uint32_t tile_strips = tiling_.cube.baseN / kStripColumns;
    for (uint32_t tiles = DivideUp(strips.end - strips.begin, tile_strips); tiles > 0; --tiles) {
      const uint32_t column = strips.begin * kStripColumns;
      strips.begin += DivideUp(strips.end - strips.begin, tiles);
      const uint32_t columns = Smaller(strips.begin * kStripColumns, tiling_.columns) - column;
      for (uint32_t row = panel.rows.begin; row < panel.rows.end; row += tile_rows) {
        MultiplyTile(panel.expert, row, Smaller(tile_rows, panel.rows.end - row), column, columns);
      }
    }
  }

  __aicore__ inline void MultiplyTile(uint64_t expert, uint64_t row, uint32_t rows, uint32_t column, uint32_t columns) {
    const uint64_t weight_row = expert * tiling_.columns + column;
    cube_.SetOrgShape(tiling_.rows, tiling_.columns, tiling_.depth);
    cube_.SetSingleShape(rows, columns, tiling_.depth);
    cube_.SetTensorA(x_[row * tiling_.depth], false);
    cube_.SetTensorB(weights_[weight_row * tiling_.depth], true);
    if (tiling_.cube.isBias) {
      cube_.SetBias(bias_[weight_row]);
    }
    cube_.template IterateAll<false>(y_[row * tiling_.columns + column], 0);
  }

  const MoeFuseGroupedMatmulTiling& tiling_;
  GlobalTensor<In> x_;
  GlobalTensor<In> weights_;
  GlobalTensor<float> bias_;
  GlobalTensor<Out> y_;
  MatmulImpl<Operand<In>, Operand<In, true>, Operand<Out>, Operand<float>, CFG_MDL> cube_;
};

}  // namespace moe_fuse
