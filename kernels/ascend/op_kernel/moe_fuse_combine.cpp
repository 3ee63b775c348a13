#include "moe_fuse_combine.h"

extern "C" __global__ __aicore__ void moe_fuse_combine(GM_ADDR rows, GM_ADDR inverse, GM_ADDR mix, GM_ADDR y,
                                                       GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  moe_fuse::Combiner<DTYPE_ROWS> kernel(sizes, rows, inverse, mix, y);
  moe_fuse::ProcessOwnTiles(sizes, kernel);
}
