// MoECombine.
#include <algorithm>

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
  constexpr int64_t kValuesPerTask = 1 << 15;  // enough to outweigh waking a thread
  const int64_t share = CeilDiv(kValuesPerTask, k * width);
  host.ParallelFor(CeilDiv(tokens, share), [&](int64_t task) {
    for (int64_t token = task * share; token < std::min(tokens, (task + 1) * share); ++token) level.combine(job, token);
  });
}

}  // namespace moe_fuse
