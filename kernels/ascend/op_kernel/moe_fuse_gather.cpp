#include "moe_fuse_gather.h"

extern "C" __global__ __aicore__ void moe_fuse_gather(GM_ADDR x, GM_ADDR order, GM_ADDR mix, GM_ADDR y,
                                                      GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  const moe_fuse::TokenReader<DTYPE_X> reader(sizes, x, order);
  if (sizes.has_mix) {
    moe_fuse::ScaledGather<DTYPE_X> kernel(sizes, reader, mix, y);
    moe_fuse::ProcessOwnTiles(sizes, kernel);
  } else {
    moe_fuse::PlainGather<DTYPE_X> kernel(sizes, reader, y);
    moe_fuse::ProcessOwnTiles(sizes, kernel);
  }
}
