#pragma once

#include "register/tilingdata_base.h"
#include "tiling/tiling_api.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseGroupedMatmulTiling)
TILING_DATA_FIELD_DEF(uint32_t, experts);
TILING_DATA_FIELD_DEF(uint32_t, rows);     // R
TILING_DATA_FIELD_DEF(uint32_t, columns);  // N
TILING_DATA_FIELD_DEF(uint32_t, depth);    // K
TILING_DATA_FIELD_DEF_STRUCT(TCubeTiling, cube);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseGroupedMatmul, MoeFuseGroupedMatmulTiling)

}  // namespace optiling
