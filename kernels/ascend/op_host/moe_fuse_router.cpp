#include "moe_fuse_launch.h"
#include "moe_fuse_router_tiling.h"

namespace moe_fuse {
namespace router {

enum Inputs { kLogits, kSelectionBias, kExpertScale };
enum Outputs { kMix, kIds, kOrder, kInverse, kOffsets };
enum Attributes {
  kExperts,
  kK,
  kScoring,
  kSelectOn,
  kGroups,
  kKeptGroups,
  kGroupTop,
  kGroupMask,
  kNormalize,
  kEpsilon,
  kMinSum,
  kScale
};

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  const int64_t tokens = InputSize(context, kLogits, 0);
  const int64_t k = Attribute(context, kK);
  *context->GetOutputShape(kMix) = gert::Shape({tokens, k});
  *context->GetOutputShape(kIds) = gert::Shape({tokens, k});
  return InferPlan(context, kOrder, tokens, k, Attribute(context, kExperts));
}

ge::graphStatus InferTypes(gert::InferDataTypeContext* context) {
  for (const size_t output : {kIds, kOrder, kInverse, kOffsets}) {
    context->SetOutputDataType(output, ge::DT_INT32);
  }
  return context->SetOutputDataType(kMix, ge::DT_FLOAT);
}

bool AttributesFit(const gert::TilingContext* context) {
  const int64_t experts = Attribute(context, kExperts);
  const int64_t groups = Attribute(context, kGroups);
  return Within(experts, 1, kMaxExperts) && Within(Attribute(context, kK), 1, experts) &&
         Within(Attribute(context, kScoring), 0, 2) && Within(groups, 1, experts) && experts % groups == 0 &&
         Within(Attribute(context, kKeptGroups), 1, groups) && Within(Attribute(context, kGroupTop), 1, 2);
}

int64_t SortPitch(int64_t columns) { return columns <= 32 ? 32 : 2 * SortPitch(DivideUp(columns, 2)); }

// The UB that op_kernel/moe_fuse_router.h takes for each token of a tile: words per lane, and a byte for all masks.
int64_t TokenBytes(const gert::TilingContext* context) {
  const int64_t expert_lanes = SortPitch(Attribute(context, kExperts));
  const int64_t groups = Attribute(context, kGroups);
  const int64_t row_totals = 9 * 4;
  const int64_t choices = RoundUp(Attribute(context, kK), 8) * 5 * 4;
  const int64_t keys = expert_lanes * (11 * 4 + 2 * FirstInputElementBytes(context) + 1);
  const int64_t group_limit = expert_lanes * 2 * 4 + SortPitch(groups) * (6 * 4 + 1);
  const int64_t factors = HasInput(context, kExpertScale) ? expert_lanes * 4 : 0;
  return row_totals + choices + keys + factors + (Attribute(context, kKeptGroups) < groups ? group_limit : 0);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  if (!AttributesFit(context)) {
    return Refuse(context, "an attribute is out of range");
  }
  const int64_t tokens = InputSize(context, kLogits, 0);
  const int64_t experts = Attribute(context, kExperts);
  const bool has_bias = HasInput(context, kSelectionBias);
  const bool has_expert_scale = HasInput(context, kExpertScale);
  if (!InputIs(context, kLogits, {tokens, experts}) || (has_bias && !InputIs(context, kSelectionBias, {experts})) ||
      (has_expert_scale && !InputIs(context, kExpertScale, {experts})) || tokens * Attribute(context, kK) > kMaxCount) {
    return Refuse(context, "logits must be [T,E], selection_bias and expert_scale [E], and T*k below 2^31");
  }
  // Up to this many keys, one core is done before several would have met.
  constexpr int64_t kKeysPerCore = 1024;
  const int64_t cores = VectorCoresFor(context, DivideUp(tokens * SortPitch(experts), kKeysPerCore));

  optiling::MoeFuseRouterTiling tiling;
  tiling.set_tokens(tokens);
  // UB holds fewer than the 255 rows, or runs of 32 keys, that one instruction can take.
  tiling.set_tile_tokens(Confine(DivideUp(tokens, cores), 1, UsableUbBytes(context) / TokenBytes(context)));
  tiling.set_experts(experts);
  tiling.set_k(Attribute(context, kK));
  tiling.set_scoring(Attribute(context, kScoring));
  tiling.set_selects_on_logits(Attribute(context, kSelectOn));
  tiling.set_has_bias(has_bias);
  tiling.set_has_expert_scale(has_expert_scale);
  tiling.set_groups(Attribute(context, kGroups));
  tiling.set_kept_groups(Attribute(context, kKeptGroups));
  tiling.set_group_top(Attribute(context, kGroupTop));
  tiling.set_masks_with_zero(Attribute(context, kGroupMask));
  tiling.set_normalize(Attribute(context, kNormalize));
  tiling.set_epsilon_bits(Attribute(context, kEpsilon));
  tiling.set_min_sum_bits(Attribute(context, kMinSum));
  tiling.set_scale_bits(Attribute(context, kScale));
  return LaunchPlanner(context, tiling, cores, experts);
}

}  // namespace router
}  // namespace moe_fuse

namespace ops {

class MoeFuseRouter : public moe_fuse::Definition {
 public:
  explicit MoeFuseRouter(const char* name) : Definition(name, Floats().size()) {
    Takes("logits", Floats());
    MayTake("selection_bias", {ge::DT_FLOAT});
    MayTake("expert_scale", {ge::DT_FLOAT});
    Gives("mix", {ge::DT_FLOAT});
    for (const char* output : {"ids", "order", "inverse", "offsets"}) {
      Gives(output, {ge::DT_INT32});
    }
    HasAttributes({"experts", "k", "scoring", "select_on", "groups", "kept_groups", "group_top", "group_mask",
                   "normalize", "epsilon_bits", "min_sum_bits", "scale_bits"});
    Uses(moe_fuse::router::InferShapes, moe_fuse::router::InferTypes, moe_fuse::router::Tile);
  }
};

OP_ADD(MoeFuseRouter);

}  // namespace ops
