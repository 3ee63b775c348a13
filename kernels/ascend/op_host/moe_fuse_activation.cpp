#include "moe_fuse_activation_tiling.h"
#include "moe_fuse_launch.h"

namespace moe_fuse {
namespace activation {

enum Inputs { kProducts };
enum Attributes { kOutputType, kActivation, kGated, kAlpha, kGateMax, kUpMin, kUpMax, kUpOffset };

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  const int64_t products = InputSize(context, kProducts, 1);
  const int64_t columns = Attribute(context, kGated) && products != kUnknown ? products / 2 : products;
  *context->GetOutputShape(0) = gert::Shape({InputSize(context, kProducts, 0), columns});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t halves = Attribute(context, kGated) ? 2 : 1;
  const int64_t rows = InputSize(context, kProducts, 0);
  const int64_t columns = InputSize(context, kProducts, 1) / halves;
  if (!InputIs(context, kProducts, {rows, halves * columns}) || !Within(Attribute(context, kActivation), 0, 7)) {
    return Refuse(context, "products must be [R,N], with N even when gated, and the activation a known one");
  }
  optiling::MoeFuseActivationTiling tiling;
  tiling.set_activation(Attribute(context, kActivation));
  tiling.set_gated(halves == 2);
  tiling.set_alpha_bits(Attribute(context, kAlpha));
  tiling.set_gate_max_bits(Attribute(context, kGateMax));
  tiling.set_up_min_bits(Attribute(context, kUpMin));
  tiling.set_up_max_bits(Attribute(context, kUpMax));
  tiling.set_up_offset_bits(Attribute(context, kUpOffset));
  // Each half and the output are double-buffered, beside five temporaries.
  return LaunchOnTiles(context, tiling, rows, columns, (2 * (halves + 1) + 5) * sizeof(float));
}

}  // namespace activation
}  // namespace moe_fuse

namespace ops {

class MoeFuseActivation : public moe_fuse::Definition {
 public:
  explicit MoeFuseActivation(const char* name) : Definition(name, Floats().size()) {
    Takes("products", {ge::DT_FLOAT});
    Gives("y", Floats());
    HasAttributes({"output_type", "activation", "gated", "alpha_bits", "gate_max_bits", "up_min_bits", "up_max_bits",
                   "up_offset_bits"});
    Uses(moe_fuse::activation::InferShapes, moe_fuse::InferTypeFromAttribute, moe_fuse::activation::Tile);
  }
};

OP_ADD(MoeFuseActivation);

}  // namespace ops
