#include "moe_fuse_grouped_matmul_tiling.h"
#include "moe_fuse_products.h"

namespace moe_fuse {
namespace grouped_matmul {

enum Inputs { kX, kWeights, kOffsets, kBias };

// Gives each operand two buffers in L1, which hold as many steps along K as fit: longer loads use the bus better.
void FillL1(const gert::TilingContext* context, const Product& product, optiling::TCubeTiling& cube) {
  const int64_t columns = TileColumns(context, product, kMaxFeatures);
  const int64_t depth = TileDepth(context, product, columns);
  const int64_t room = BufferBytes(context, platform_ascendc::CoreMemType::L1);
  const int64_t bias = HasInput(context, kBias) ? columns * static_cast<int64_t>(sizeof(float)) : 0;
  const auto steps = [&](int64_t bytes, int64_t side) {
    return Confine(bytes / (2 * side * depth * FirstInputElementBytes(context)), 1, DivideUp(product.depth, depth));
  };
  int64_t rows_step = steps(room / 2 - bias, TileRows(product)), weights_step = steps(room / 2, columns);
  int64_t& longer = rows_step > weights_step ? rows_step : weights_step;
  longer -= longer % std::min(rows_step, weights_step);
  cube.set_stepM(1);
  cube.set_stepN(1);
  cube.set_stepKa(rows_step);
  cube.set_stepKb(weights_step);
  cube.set_depthA1(2 * rows_step);
  cube.set_depthB1(2 * weights_step);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const Product product = ProductOf(context);
  if (!InputIs(context, kWeights, {product.experts, product.columns, product.depth})) {
    return Refuse(context, "x must be [R,K] and weights [E,N,K]");
  }
  optiling::MoeFuseGroupedMatmulTiling tiling;
  if (TileProduct(context, product, kOffsets, kMaxFeatures, tiling) != ge::GRAPH_SUCCESS) {
    return ge::GRAPH_FAILED;
  }
  FillL1(context, product, tiling.cube);
  return Launch(context, tiling, Confine(Strips(product), 1, Chip(context).GetCoreNumAic()));
}

}  // namespace grouped_matmul
}  // namespace moe_fuse

namespace ops {

class MoeFuseGroupedMatmul : public moe_fuse::Definition {
 public:
  explicit MoeFuseGroupedMatmul(const char* name) : Definition(name, moe_fuse::ProductInputs().size()) {
    Takes("x", moe_fuse::ProductInputs());
    Takes("weights", moe_fuse::ProductInputs());
    Takes("offsets", {ge::DT_INT32});
    MayTake("bias", {ge::DT_FLOAT});
    Gives("y", moe_fuse::ProductOutputs());
    HasAttributes({"output_type"});
    Uses(moe_fuse::InferProductShape, moe_fuse::InferTypeFromAttribute, moe_fuse::grouped_matmul::Tile);
  }
};

OP_ADD(MoeFuseGroupedMatmul);

}  // namespace ops
