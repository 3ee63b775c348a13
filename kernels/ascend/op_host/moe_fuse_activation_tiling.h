#pragma once

#include "register/tilingdata_base.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseActivationTiling)
TILING_DATA_FIELD_DEF(uint32_t, rows);
TILING_DATA_FIELD_DEF(uint32_t, columns);  // Of the output.
TILING_DATA_FIELD_DEF(uint32_t, tile_rows);
TILING_DATA_FIELD_DEF(uint32_t, tile_columns);
TILING_DATA_FIELD_DEF(uint32_t, activation);
TILING_DATA_FIELD_DEF(uint32_t, gated);
TILING_DATA_FIELD_DEF(uint32_t, alpha_bits);
TILING_DATA_FIELD_DEF(uint32_t, gate_max_bits);
TILING_DATA_FIELD_DEF(uint32_t, up_min_bits);
TILING_DATA_FIELD_DEF(uint32_t, up_max_bits);
TILING_DATA_FIELD_DEF(uint32_t, up_offset_bits);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseActivation, MoeFuseActivationTiling)

}  // namespace optiling
