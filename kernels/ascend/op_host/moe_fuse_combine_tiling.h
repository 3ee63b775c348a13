#pragma once

#include "register/tilingdata_base.h"

namespace optiling {

BEGIN_TILING_DATA_DEF(MoeFuseCombineTiling)
TILING_DATA_FIELD_DEF(uint32_t, rows);  // Of the output, so the number of tokens.
TILING_DATA_FIELD_DEF(uint32_t, columns);
TILING_DATA_FIELD_DEF(uint32_t, tile_rows);
TILING_DATA_FIELD_DEF(uint32_t, tile_columns);
TILING_DATA_FIELD_DEF(uint32_t, k);
TILING_DATA_FIELD_DEF(uint32_t, has_mix);
END_TILING_DATA_DEF;

REGISTER_TILING_DATA_CLASS(MoeFuseCombine, MoeFuseCombineTiling)

}  // namespace optiling
