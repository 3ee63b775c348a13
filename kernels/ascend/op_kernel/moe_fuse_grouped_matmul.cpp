#include "moe_fuse_grouped_matmul.h"

extern "C" __global__ __aicore__ void moe_fuse_grouped_matmul(GM_ADDR x, GM_ADDR weights, GM_ADDR offsets, GM_ADDR bias,
                                                              GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  if ASCEND_IS_AIV {
    return;
  }
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  moe_fuse::GroupedProduct<DTYPE_X, DTYPE_Y> kernel(sizes, x, weights, bias, y);
  kernel.Run(offsets);
}
