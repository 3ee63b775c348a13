#include "moe_fuse_router.h"

#include "moe_fuse_planner.h"

extern "C" __global__ __aicore__ void moe_fuse_router(GM_ADDR logits, GM_ADDR selection_bias, GM_ADDR expert_scale,
                                                      GM_ADDR mix, GM_ADDR ids, GM_ADDR order, GM_ADDR inverse,
                                                      GM_ADDR offsets, GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
  GET_TILING_DATA(sizes, tiling);
  AscendC::TPipe pipe;
  const moe_fuse::Range tokens = moe_fuse::OwnShare(sizes.tokens);
  moe_fuse::Router<DTYPE_LOGITS> router(sizes, logits, mix, ids);
  router.Run(tokens, selection_bias, expert_scale);

  // The planner takes over UB, and reads back the ids that this core wrote.
  AscendC::PipeBarrier<PIPE_ALL>();
  pipe.Reset();
  moe_fuse::Planner planner(ids, sizes.experts, {tokens.begin * sizes.k, tokens.end * sizes.k});
  planner.Run(order, inverse, offsets, workspace);
}
