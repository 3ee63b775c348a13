// What the two grouped products share. Their first input is x, their second has [E,N] first, and bias follows offsets.
#pragma once

#include "moe_fuse_launch.h"
#include "tiling/tiling_api.h"

namespace moe_fuse {

constexpr int64_t kMaxFeatures = 65535;  // The cube's loads hold a row's length in 16 bits.
constexpr int64_t kFractal = 16;         // The side of the cube.
constexpr int64_t kMostTileRows = 128;
constexpr int64_t kMostTileDepth = 256;

struct Product {
  int64_t rows, depth, experts, columns;
};

inline Product ProductOf(const gert::TilingContext* context) {
  return {InputSize(context, 0, 0), InputSize(context, 0, 1), InputSize(context, 1, 0), InputSize(context, 1, 1)};
}

// The most pieces of work that there can be.
inline int64_t Strips(const Product& product) { return product.rows * DivideUp(product.columns, kFractal); }

inline std::vector<ge::DataType> ProductInputs() {
  return {ge::DT_FLOAT16, ge::DT_BF16, ge::DT_FLOAT, ge::DT_FLOAT16, ge::DT_BF16};
}

inline std::vector<ge::DataType> ProductOutputs() {
  return {ge::DT_FLOAT16, ge::DT_BF16, ge::DT_FLOAT, ge::DT_FLOAT, ge::DT_FLOAT};
}

inline ge::graphStatus InferProductShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = gert::Shape({InputSize(context, 0, 0), InputSize(context, 1, 1)});
  return ge::GRAPH_SUCCESS;
}

inline matmul_tiling::DataType CubeType(ge::DataType type) {
  switch (type) {
    case ge::DT_FLOAT16:
      return matmul_tiling::DataType::DT_FLOAT16;
    case ge::DT_BF16:
      return matmul_tiling::DataType::DT_BF16;
    default:
      return matmul_tiling::DataType::DT_FLOAT;
  }
}

// The largest tile fills L0C with float32 sums.
inline int64_t TileColumns(const gert::TilingContext* context, const Product& product, int64_t widest) {
  const int64_t sums = BufferBytes(context, platform_ascendc::CoreMemType::L0_C) / sizeof(float);
  return std::min({RoundUp(product.columns, kFractal), sums / kMostTileRows, widest});
}

inline int64_t TileRows(const Product& product) {
  return Confine(RoundUp(product.rows, kFractal), kFractal, kMostTileRows);
}

// Two steps along K fill L0A or L0B, so that one is loaded while the other is multiplied.
inline int64_t TileDepth(const gert::TilingContext* context, const Product& product, int64_t tile_columns) {
  const int64_t lines = std::min(BufferBytes(context, platform_ascendc::CoreMemType::L0_A) / TileRows(product),
                                 BufferBytes(context, platform_ascendc::CoreMemType::L0_B) / tile_columns);
  const int64_t depth = lines / (2 * FirstInputElementBytes(context)) / kFractal * kFractal;
  return Confine(RoundUp(product.depth, kFractal), kFractal, std::min(depth, kMostTileDepth));
}

// Describes the largest tile. The kernel gives each tile's real size at run time.
inline bool TileCube(const gert::TilingContext* context, const Product& product, bool has_bias, int64_t tile_columns,
                     optiling::TCubeTiling& result) {
  const int64_t tile_rows = TileRows(product);
  const auto memory = matmul_tiling::TPosition::GM;
  const auto plain = matmul_tiling::CubeFormat::ND;
  const auto operand = CubeType(context->GetInputDesc(0)->GetDataType());

  matmul_tiling::MatmulApiTiling cube(Chip(context));
  cube.SetAType(memory, plain, operand, false);
  cube.SetBType(memory, plain, operand, true);
  cube.SetCType(memory, plain, CubeType(context->GetOutputDesc(0)->GetDataType()));
  cube.SetBiasType(memory, plain, matmul_tiling::DataType::DT_FLOAT);
  cube.SetBias(has_bias);
  cube.SetOrgShape(std::max(product.rows, tile_rows), std::max(product.columns, tile_columns), product.depth);
  cube.SetShape(tile_rows, tile_columns, product.depth);
  cube.SetFixSplit(tile_rows, tile_columns, TileDepth(context, product, tile_columns));
  return cube.GetTiling(result) != -1;
}

// Checks all inputs but the weights, and fills the fields that both tilings have.
template <typename Tiling>
ge::graphStatus TileProduct(gert::TilingContext* context, const Product& product, size_t offsets, int64_t widest,
                            Tiling& tiling) {
  const bool has_bias = HasInput(context, offsets + 1);
  if (!InputIs(context, 0, {product.rows, product.depth}) || !InputIs(context, offsets, {product.experts + 1}) ||
      (has_bias && !InputIs(context, offsets + 1, {product.experts, product.columns}))) {
    return Refuse(context, "x must be [R,K], offsets [E+1] and bias [E,N]");
  }
  if (product.rows > kMaxCount || !Within(product.experts, 1, kMaxExperts) ||
      !Within(product.columns, 1, kMaxFeatures) || !Within(product.depth, 1, kMaxFeatures)) {
    return Refuse(context, "R must be below 2^31, E from 1 to 512, and N and K from 1 to 65535");
  }
  tiling.set_experts(product.experts);
  tiling.set_rows(product.rows);
  tiling.set_columns(product.columns);
  tiling.set_depth(product.depth);
  if (!TileCube(context, product, has_bias, TileColumns(context, product, widest), tiling.cube)) {
    return Refuse(context, "the Matmul library found no tiling");
  }
  return ge::GRAPH_SUCCESS;
}

}  // namespace moe_fuse
