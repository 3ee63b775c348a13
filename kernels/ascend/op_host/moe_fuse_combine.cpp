#include "moe_fuse_combine_tiling.h"
#include "moe_fuse_launch.h"

namespace moe_fuse {
namespace combine {

enum Inputs { kRows, kInverse, kMix };

ge::graphStatus InferShapes(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = gert::Shape({InputSize(context, kInverse, 0), InputSize(context, kRows, 1)});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t tokens = InputSize(context, kInverse, 0);
  const int64_t k = InputSize(context, kInverse, 1);
  const int64_t columns = InputSize(context, kRows, 1);
  const bool has_mix = HasInput(context, kMix);
  if (!Within(k, 1, kMaxExperts) || tokens * k > kMaxCount || !InputIs(context, kInverse, {tokens, k}) ||
      !InputIs(context, kRows, {tokens * k, columns}) || (has_mix && !InputIs(context, kMix, {tokens, k}))) {
    return Refuse(context, "rows must be [T*k,N], and inverse and mix [T,k], with k from 1 to 512");
  }
  optiling::MoeFuseCombineTiling tiling;
  tiling.set_k(k);
  tiling.set_has_mix(has_mix);
  // Each of the k terms, and their sum, has two narrow buffers and a wide one.
  return LaunchOnTiles(context, tiling, tokens, columns, (k + 1) * (2 * FirstInputElementBytes(context) + 4));
}

}  // namespace combine
}  // namespace moe_fuse

namespace ops {

class MoeFuseCombine : public moe_fuse::Definition {
 public:
  explicit MoeFuseCombine(const char* name) : Definition(name, Floats().size()) {
    Takes("rows", Floats());
    Takes("inverse", {ge::DT_INT32});
    MayTake("mix", {ge::DT_FLOAT});
    Gives("y", Floats());
    Uses(moe_fuse::combine::InferShapes, moe_fuse::InferTypeOfFirstInput, moe_fuse::combine::Tile);
  }
};

OP_ADD(MoeFuseCombine);

}  // namespace ops
