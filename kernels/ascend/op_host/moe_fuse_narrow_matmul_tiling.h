#pragma once

#include "register/tilingdata_base.h"
#include "tiling/tiling_api.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseNarrowMatmulTiling)
TILING_DATA_FIELD_DEF(uint32_t, experts);
TILING_DATA_FIELD_DEF(uint32_t, rows);     // R
TILING_DATA_FIELD_DEF(uint32_t, columns);  // N
TILING_DATA_FIELD_DEF(uint32_t, depth);    // K
TILING_DATA_FIELD_DEF(uint32_t, padded_depth);
TILING_DATA_FIELD_DEF(uint32_t, bits);
TILING_DATA_FIELD_DEF(uint32_t, block_size);
TILING_DATA_FIELD_DEF(uint32_t, scale_terms);
TILING_DATA_FIELD_DEF(uint32_t, has_zero_points);
TILING_DATA_FIELD_DEF(uint32_t, piece_lanes);  // The most values that are widened at once.
TILING_DATA_FIELD_DEF(uint32_t, tile_pitch);   // The elements of the workspace that each vector core has.
TILING_DATA_FIELD_DEF(uint32_t, unused);       // The next field starts on 8 bytes.
TILING_DATA_FIELD_DEF_STRUCT(TCubeTiling, cube);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseNarrowMatmul, MoeFuseNarrowMatmulTiling)

}  // namespace optiling
