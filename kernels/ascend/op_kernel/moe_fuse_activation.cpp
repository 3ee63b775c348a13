#include "moe_fuse_activation.h"

extern "C" __global__ __aicore__ void moe_fuse_activation(GM_ADDR products, GM_ADDR y, GM_ADDR workspace,
                                                          GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  moe_fuse::Activator<DTYPE_Y> kernel(sizes, products, y);
  moe_fuse::ProcessOwnTiles(sizes, kernel);
}
