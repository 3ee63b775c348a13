#include "moe_fuse_gather_tiling.h"
#include "moe_fuse_launch.h"

namespace moe_fuse {
namespace gather {

enum Inputs { kX, kOrder, kMix };
enum Attributes { kK };

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = gert::Shape({InputSize(context, kOrder, 0), InputSize(context, kX, 1)});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t tokens = InputSize(context, kX, 0);
  const int64_t columns = InputSize(context, kX, 1);
  const int64_t k = Attribute(context, kK);
  const bool has_mix = HasInput(context, kMix);
  if (!Within(k, 1, kMaxCount) || !InputIs(context, kX, {tokens, columns}) || !InputIs(context, kOrder, {tokens * k}) ||
      (has_mix && !InputIs(context, kMix, {tokens, k}))) {
    return Refuse(context, "x must be [T,K], order [T*k] and mix [T,k]");
  }
  optiling::MoeFuseGatherTiling tiling;
  tiling.set_k(k);
  tiling.set_has_mix(has_mix);
  const int64_t queue = 2 * FirstInputElementBytes(context);
  return LaunchOnTiles(context, tiling, tokens * k, columns, has_mix ? 2 * queue + sizeof(float) : queue);
}

}  // namespace gather
}  // namespace moe_fuse

namespace ops {

class MoeFuseGather : public moe_fuse::Definition {
 public:
  explicit MoeFuseGather(const char* name) : Definition(name, Floats().size()) {
    Takes("x", Floats());
    Takes("order", {ge::DT_INT32});
    MayTake("mix", {ge::DT_FLOAT});
    Gives("y", Floats());
    HasAttributes({"k"});
    Uses(moe_fuse::gather::InferShapes, moe_fuse::InferTypeOfFirstInput, moe_fuse::gather::Tile);
  }
};

OP_ADD(MoeFuseGather);

}  // namespace ops
