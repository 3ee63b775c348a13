#pragma once

#include "register/tilingdata_base.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseRouterTiling)
TILING_DATA_FIELD_DEF(uint32_t, tokens);
TILING_DATA_FIELD_DEF(uint32_t, tile_tokens);
TILING_DATA_FIELD_DEF(uint32_t, experts);
TILING_DATA_FIELD_DEF(uint32_t, k);
TILING_DATA_FIELD_DEF(uint32_t, scoring);
TILING_DATA_FIELD_DEF(uint32_t, selects_on_logits);
TILING_DATA_FIELD_DEF(uint32_t, has_bias);
TILING_DATA_FIELD_DEF(uint32_t, has_expert_scale);
TILING_DATA_FIELD_DEF(uint32_t, groups);
TILING_DATA_FIELD_DEF(uint32_t, kept_groups);
TILING_DATA_FIELD_DEF(uint32_t, group_top);
TILING_DATA_FIELD_DEF(uint32_t, masks_with_zero);
TILING_DATA_FIELD_DEF(uint32_t, normalize);
TILING_DATA_FIELD_DEF(uint32_t, epsilon_bits);
TILING_DATA_FIELD_DEF(uint32_t, min_sum_bits);
TILING_DATA_FIELD_DEF(uint32_t, scale_bits);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseRouter, MoeFuseRouterTiling)

}  // namespace optiling
