// MoECombine.
#include "core/level.h"

namespace moe_fuse {

void Combine::Run(const Level& level, Host& host) const {
  const Tensor rows = host.Input(kRows), inverse = host.Input(kInverse), mix = host.Input(kMix);
  RequireTensor("inverse", inverse, Type::kInt32, {kAnyExtent, kAnyExtent});
  const int64_t tokens = inverse.shape[0], k = inverse.shape[1];
  RequireExtent("the number of choices per token", k);
  RequireFloatTensor("rows", rows, {tokens * k, kAnyExtent});
  const int64_t width = rows.shape[1];
  RequireExtent("the width of rows", width);
  if (mix) RequireTensor("mix", mix, Type::kFloat32, inverse.shape);
  RequireIndices("inverse", inverse, tokens * k);

  const CombineJob job = {
      .type = rows.type,
      .rows = rows.As<std::byte>(),
      .y = static_cast<std::byte*>(host.Output(0, rows.type, {tokens, width})),
      .inverse = inverse.As<int32_t>(),
      .mix = mix.As<float>(),
      .k = k,
      .width = width,
  };
  ForEachRow(host, tokens, k * width, [&](int64_t token) { level.rows.combine(job, token); });
}

}  // namespace moe_fuse
