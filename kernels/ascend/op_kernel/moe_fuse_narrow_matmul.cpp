#include "moe_fuse_narrow_matmul.h"

extern "C" __global__ __aicore__ void moe_fuse_narrow_matmul(GM_ADDR x, GM_ADDR codes, GM_ADDR scales, GM_ADDR offsets,
                                                             GM_ADDR bias, GM_ADDR y, GM_ADDR workspace,
                                                             GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  moe_fuse::RequestedCube<DTYPE_X, DTYPE_Y> cube;
  // A cube core serves its two vector cores in here, and then returns.
  REGIST_MATMUL_OBJ(&pipe, GetSysWorkSpacePtr(), cube, &sizes.cube);
  const moe_fuse::Operands<DTYPE_X, DTYPE_Y> operands(x, bias, y);
  moe_fuse::NarrowProduct<DTYPE_X, DTYPE_Y> kernel(sizes, cube, operands, codes, scales,
                                                   AscendC::GetUserWorkspace(workspace));
  kernel.Run(offsets);
}
