#include "moe_fuse_planner.h"

extern "C" __global__ __aicore__ void moe_fuse_dispatch(GM_ADDR ids, GM_ADDR order, GM_ADDR inverse, GM_ADDR offsets,
                                                        GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  moe_fuse::Planner planner(ids, sizes.experts, moe_fuse::OwnShare(sizes.choices));
  planner.Run(order, inverse, offsets, workspace);
}
