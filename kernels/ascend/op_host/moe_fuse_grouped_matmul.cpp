#include "moe_fuse_grouped_matmul_tiling.h"
#include "moe_fuse_products.h"

namespace moe_fuse {
namespace grouped_matmul {

enum Inputs { kX, kWeights, kOffsets, kBias };

ge::graphStatus Tile(gert::TilingContext* context) {
  const Product product = ProductOf(context);
  if (!InputIs(context, kWeights, {product.experts, product.columns, product.depth})) {
    return Refuse(context, "x must be [R,K] and weights [E,N,K]");
  }
  optiling::MoeFuseGroupedMatmulTiling tiling;
  if (TileProduct(context, product, kOffsets, kMaxFeatures, tiling) != ge::GRAPH_SUCCESS) {
    return ge::GRAPH_FAILED;
  }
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
