#include "moe_fuse_grouped_matmul_tiling.h"
#include "moe_fuse_launch.h"

namespace moe_fuse {
namespace grouped_matmul {

enum Inputs { kX, kWeights, kOffsets, kBias };

constexpr int64_t kMaxFeatures = 65535;  // The cube's loads hold a row's length in 16 bits.
constexpr int64_t kFractal = 16;         // The side of the cube.
constexpr int64_t kMostTileRows = 128;

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = gert::Shape({InputSize(context, kX, 0), InputSize(context, kWeights, 1)});
  return ge::GRAPH_SUCCESS;
}

matmul_tiling::DataType CubeType(ge::DataType type) {
  switch (type) {
    case ge::DT_FLOAT16:
      return matmul_tiling::DataType::DT_FLOAT16;
    case ge::DT_BF16:
      return matmul_tiling::DataType::DT_BF16;
    default:
      return matmul_tiling::DataType::DT_FLOAT;
  }
}

// Describes the largest tile, which fills L0C with float32 sums. The kernel gives each tile's real size at run time.
bool TileCube(const gert::TilingContext* context, int64_t rows, int64_t columns, int64_t depth,
              optiling::TCubeTiling& result) {
  const int64_t sums = BufferBytes(context, platform_ascendc::CoreMemType::L0_C) / sizeof(float);
  const int64_t tile_rows = Confine(RoundUp(rows, kFractal), kFractal, kMostTileRows);
  const int64_t tile_columns = std::min(RoundUp(columns, kFractal), sums / kMostTileRows);
  const auto memory = matmul_tiling::TPosition::GM;
  const auto plain = matmul_tiling::CubeFormat::ND;
  const auto operand = CubeType(context->GetInputDesc(kX)->GetDataType());

  matmul_tiling::MatmulApiTiling cube(Chip(context));
  cube.SetAType(memory, plain, operand, false);
  cube.SetBType(memory, plain, operand, true);
  cube.SetCType(memory, plain, CubeType(context->GetOutputDesc(0)->GetDataType()));
  cube.SetBiasType(memory, plain, matmul_tiling::DataType::DT_FLOAT);
  cube.SetBias(HasInput(context, kBias));
  cube.SetOrgShape(std::max(rows, tile_rows), std::max(columns, tile_columns), depth);
  cube.SetShape(tile_rows, tile_columns, depth);
  cube.SetFixSplit(tile_rows, tile_columns);
  return cube.GetTiling(result) != -1;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t rows = InputSize(context, kX, 0);
  const int64_t experts = InputSize(context, kWeights, 0);
  const int64_t columns = InputSize(context, kWeights, 1);
  const int64_t depth = InputSize(context, kWeights, 2);
  if (!InputIs(context, kX, {rows, depth}) || !InputIs(context, kWeights, {experts, columns, depth}) ||
      !InputIs(context, kOffsets, {experts + 1}) ||
      (HasInput(context, kBias) && !InputIs(context, kBias, {experts, columns}))) {
    return Refuse(context, "x must be [R,K], weights [E,N,K], offsets [E+1] and bias [E,N]");
  }
  if (rows > kMaxCount || !Within(experts, 1, kMaxExperts) || !Within(columns, 1, kMaxFeatures) ||
      !Within(depth, 1, kMaxFeatures)) {
    return Refuse(context, "R must be below 2^31, E from 1 to 512, and N and K from 1 to 65535");
  }
  optiling::MoeFuseGroupedMatmulTiling tiling;
  tiling.set_experts(experts);
  tiling.set_rows(rows);
  tiling.set_columns(columns);
  tiling.set_depth(depth);
  if (!TileCube(context, rows, columns, depth, tiling.cube)) {
    return Refuse(context, "the Matmul library found no tiling");
  }
  return Launch(context, tiling, Confine(rows * DivideUp(columns, kFractal), 1, Chip(context).GetCoreNumAic()));
}

}  // namespace grouped_matmul
}  // namespace moe_fuse

namespace ops {

class MoeFuseGroupedMatmul : public moe_fuse::Definition {
 public:
  explicit MoeFuseGroupedMatmul(const char* name) : Definition(name, 5) {
    const Types operands = {ge::DT_FLOAT16, ge::DT_BF16, ge::DT_FLOAT, ge::DT_FLOAT16, ge::DT_BF16};
    Takes("x", operands);
    Takes("weights", operands);
    Takes("offsets", {ge::DT_INT32});
    MayTake("bias", {ge::DT_FLOAT});
    Gives("y", {ge::DT_FLOAT16, ge::DT_BF16, ge::DT_FLOAT, ge::DT_FLOAT, ge::DT_FLOAT});
    HasAttributes({"output_type"});
    Uses(moe_fuse::grouped_matmul::InferShapes, moe_fuse::InferTypeFromAttribute, moe_fuse::grouped_matmul::Tile);
  }
};

OP_ADD(MoeFuseGroupedMatmul);

}  // namespace ops
