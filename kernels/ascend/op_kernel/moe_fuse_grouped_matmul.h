// One product per expert over its own rows, all in one launch on the cube cores.
#pragma once

#include "moe_fuse_cube.h"

namespace moe_fuse {

// With the unit flag, the cube writes a part of a tile back while it computes the next.
inline constexpr MatmulConfig kOverlapped = GetMDLConfig(false, false, 0, false, false, false, true);

template <typename In, typename Out>
class GroupedProduct {
 public:
  __aicore__ inline GroupedProduct(const MoeFuseGroupedMatmulTiling& tiling, GM_ADDR x, GM_ADDR weights, GM_ADDR bias,
                                   GM_ADDR y)
      : tiling_(tiling), operands_(x, bias, y), weights_(Global<In>(weights)) {
    cube_.SetSubBlockIdx(0);
    cube_.Init(&tiling.cube, GetTPipePtr());
  }

  __aicore__ inline void Run(GM_ADDR offsets) {
    Panels panels(Global<int32_t>(offsets), tiling_.experts, tiling_.rows);
    Schedule schedule(panels, DivideUp(tiling_.columns, kStripColumns), GetBlockNum());
    for (Panel panel; panels.Next(panel);) {
      Tiles tiles(schedule.Take(panel), tiling_.cube.baseN, tiling_.columns);
      for (Range columns; tiles.Next(columns);) {
        const uint64_t first = static_cast<uint64_t>(panel.expert) * tiling_.columns + columns.begin;
        GlobalTensor<In> weights = weights_[first * tiling_.depth];
        // Weights that serve one tile of rows, as in decoding, would only push other data out of L2.
        if (panel.Height() <= static_cast<uint32_t>(tiling_.cube.baseM)) {
          weights.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
        }
        operands_.template Multiply<false>(cube_, tiling_, panel, columns, weights);
      }
    }
    cube_.End();
  }

 private:
  const MoeFuseGroupedMatmulTiling& tiling_;
  Operands<In, Out> operands_;
  GlobalTensor<In> weights_;
  MatmulImpl<Operand<In>, Operand<In, true>, Operand<Out>, Operand<float>, kOverlapped> cube_;
};

}  // namespace moe_fuse
