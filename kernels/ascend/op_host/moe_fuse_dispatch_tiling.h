#pragma once

#include "register/tilingdata_base.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseDispatchTiling)
TILING_DATA_FIELD_DEF(uint32_t, choices);
TILING_DATA_FIELD_DEF(uint32_t, experts);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseDispatch, MoeFuseDispatchTiling)

}  // namespace optiling
