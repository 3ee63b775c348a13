#include "moe_fuse_dispatch_tiling.h"
#include "moe_fuse_launch.h"

namespace moe_fuse {
namespace dispatch {

enum Inputs { kIds };
enum Outputs { kOrder, kInverse, kOffsets };
enum Attributes { kExperts };

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  return InferPlan(context, kOrder, InputSize(context, kIds, 0), InputSize(context, kIds, 1),
                   Attribute(context, kExperts));
}

ge::graphStatus InferTypes(gert::InferDataTypeContext* context) {
  for (const size_t output : {kOrder, kInverse, kOffsets}) {
    context->SetOutputDataType(output, ge::DT_INT32);
  }
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t tokens = InputSize(context, kIds, 0);
  const int64_t k = InputSize(context, kIds, 1);
  const int64_t experts = Attribute(context, kExperts);
  if (!InputIs(context, kIds, {tokens, k}) || tokens * k > kMaxCount || !Within(experts, 1, kMaxExperts)) {
    return Refuse(context, "ids must be [T,k] with T*k below 2^31, for 1 to 512 experts");
  }
  // Up to this many choices, one core is done before several would have met.
  constexpr int64_t kChoicesPerCore = 255;
  optiling::MoeFuseDispatchTiling tiling;
  tiling.set_choices(tokens * k);
  tiling.set_experts(experts);
  return LaunchPlanner(context, tiling, VectorCoresFor(context, DivideUp(tokens * k, kChoicesPerCore)), experts);
}

}  // namespace dispatch
}  // namespace moe_fuse

namespace ops {

class MoeFuseDispatch : public moe_fuse::Definition {
 public:
  explicit MoeFuseDispatch(const char* name) : Definition(name, 1) {
    Takes("ids", {ge::DT_INT32});
    for (const char* output : {"order", "inverse", "offsets"}) {
      Gives(output, {ge::DT_INT32});
    }
    HasAttributes({"experts"});
    Uses(moe_fuse::dispatch::InferShapes, moe_fuse::dispatch::InferTypes, moe_fuse::dispatch::Tile);
  }
};

OP_ADD(MoeFuseDispatch);

}  // namespace ops
