// MoERouter and MoEDispatch.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/level.h"

namespace moe_fuse {
namespace {

// Some tens of microseconds of work, to outweigh waking a thread.
constexpr int64_t kTokensPerTask = 32;

// Fills `best` with the positions of the largest keys, largest first. Ties go to the lower position, and NaN is last.
void SelectBest(std::span<const float> keys, std::span<int32_t> best) {
  const auto beats = [](float a, float b) { return a > b || (std::isnan(b) && !std::isnan(a)); };
  size_t filled = 0;
  for (size_t position = 0; position < keys.size(); ++position) {
    if (filled == best.size() && !beats(keys[position], keys[best.back()])) continue;
    filled = std::min(filled + 1, best.size());
    size_t rank = filled - 1;
    for (; rank > 0 && beats(keys[position], keys[best[rank - 1]]); --rank) best[rank] = best[rank - 1];
    best[rank] = static_cast<int32_t>(position);
  }
}

void Score(Scoring scoring, std::span<float> values) {
  if (scoring == Scoring::kSigmoid) {
    for (float& value : values) value = 1 / (1 + std::exp(-value));
  } else if (scoring == Scoring::kSoftmax) {
    const float largest = *std::max_element(values.begin(), values.end());
    for (float& value : values) value = std::exp(value - largest);
    const auto sum = static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0));
    for (float& value : values) value /= sum;
  }
}

// Routes one token after another, in the same buffers.
class TokenRouter {
 public:
  TokenRouter(const Router& op, const float* selection_bias, const float* expert_scale)
      : op_(op),
        bias_(selection_bias),
        expert_scale_(expert_scale),
        keys_(op.experts),
        group_scores_(op.groups),
        kept_(op.kept_groups) {}

  // Turns `logits` into scores on the way.
  void Route(std::span<float> logits, std::span<int32_t> ids, std::span<float> mix) {
    if (op_.select_on == SelectOn::kLogits) SetKeys(logits);
    const std::span<float> scores = logits;
    Score(op_.scoring, scores);
    if (op_.select_on == SelectOn::kScores) SetKeys(scores);
    if (op_.kept_groups < op_.groups) MaskGroups();
    SelectBest(keys_, ids);

    float sum = 0;
    for (const int32_t id : ids) sum += scores[id];
    const float divisor = op_.normalize ? std::max(sum + op_.epsilon, op_.min_sum) : 1;
    for (size_t j = 0; j < ids.size(); ++j) {
      mix[j] = scores[ids[j]] / divisor * op_.scale * (expert_scale_ ? expert_scale_[ids[j]] : 1);
    }
  }

 private:
  void SetKeys(std::span<const float> values) {
    for (size_t e = 0; e < values.size(); ++e) keys_[e] = bias_ ? values[e] + bias_[e] : values[e];
  }

  std::span<float> Group(int64_t group) {
    const int64_t size = op_.experts / op_.groups;
    return std::span(keys_).subspan(group * size, size);
  }

  void MaskGroups() {
    for (int64_t group = 0; group < op_.groups; ++group) {
      const std::span<float> keys = Group(group);
      int32_t best[2] = {};
      SelectBest(keys, std::span(best, op_.group_top));
      group_scores_[group] = op_.group_top == 1 ? keys[best[0]] : keys[best[0]] + keys[best[1]];
    }
    SelectBest(group_scores_, kept_);
    for (int64_t group = 0; group < op_.groups; ++group) {
      if (std::find(kept_.begin(), kept_.end(), group) != kept_.end()) continue;
      for (float& key : Group(group)) key = op_.group_mask == GroupMask::kZero ? 0 : -kInfinity;
    }
  }

  const Router& op_;
  const float *bias_, *expert_scale_;
  std::vector<float> keys_, group_scores_;
  std::vector<int32_t> kept_;
};

void RequireRowsFitInt32(int64_t tokens, int64_t k) {
  Require(tokens <= std::numeric_limits<int32_t>::max() / k, "there are too many tokens for int32 row numbers");
}

// A counting sort of the choices by expert, into the three outputs from `first_output` on.
void WritePlan(const int32_t* ids, int64_t tokens, int64_t k, int64_t experts, Host& host, int first_output) {
  const auto rows = static_cast<int32_t>(tokens * k);
  auto* order = static_cast<int32_t*>(host.Output(first_output, Type::kInt32, {rows}));
  auto* inverse = static_cast<int32_t*>(host.Output(first_output + 1, Type::kInt32, {tokens, k}));
  auto* offsets = static_cast<int32_t*>(host.Output(first_output + 2, Type::kInt32, {experts + 1}));

  std::fill_n(offsets, experts + 1, 0);
  for (int32_t choice = 0; choice < rows; ++choice) ++offsets[ids[choice] + 1];
  std::partial_sum(offsets, offsets + experts + 1, offsets);
  std::vector<int32_t> next_row(offsets, offsets + experts);
  for (int32_t choice = 0; choice < rows; ++choice) {
    inverse[choice] = next_row[ids[choice]]++;
    order[inverse[choice]] = choice;
  }
}

}  // namespace

void Router::Run(const Level& level, Host& host) const {
  RequireExtent("experts", experts);
  RequireExtent("k", k, experts);
  RequireExtent("groups", groups, experts);
  Require(experts % groups == 0, "groups does not divide experts");
  RequireExtent("kept_groups", kept_groups, groups);
  RequireExtent("group_top", group_top, std::min<int64_t>(2, experts / groups));
  const Tensor logits = host.Input(kLogits), bias = host.Input(kSelectionBias), scales = host.Input(kExpertScale);
  RequireFloatTensor("logits", logits, {kAnyExtent, experts});
  if (bias) RequireTensor("selection_bias", bias, Type::kFloat32, {experts});
  if (scales) RequireTensor("expert_scale", scales, Type::kFloat32, {experts});
  const int64_t tokens = logits.shape[0];
  RequireRowsFitInt32(tokens, k);

  auto* mix = static_cast<float*>(host.Output(0, Type::kFloat32, {tokens, k}));
  auto* ids = static_cast<int32_t*>(host.Output(1, Type::kInt32, {tokens, k}));
  host.ParallelFor(CeilDiv(tokens, kTokensPerTask), [&](int64_t task) {
    TokenRouter router(*this, bias.As<float>(), scales.As<float>());
    std::vector<float> row(experts);
    for (int64_t token = task * kTokensPerTask; token < std::min(tokens, (task + 1) * kTokensPerTask); ++token) {
      level.rows.widen(logits.type, logits.As<std::byte>() + token * experts * SizeOf(logits.type), experts,
                       row.data());
      router.Route(row, std::span(ids + token * k, k), std::span(mix + token * k, k));
    }
  });
  WritePlan(ids, tokens, k, experts, host, 2);
}

void Dispatch::Run(const Level&, Host& host) const {
  RequireExtent("experts", experts);
  const Tensor ids = host.Input(kIds);
  RequireTensor("ids", ids, Type::kInt32, {kAnyExtent, kAnyExtent});
  const int64_t tokens = ids.shape[0], k = ids.shape[1];
  RequireExtent("the number of choices per token", k);
  RequireRowsFitInt32(tokens, k);
  RequireIndices("ids", ids, experts);
  WritePlan(ids.As<int32_t>(), tokens, k, experts, host, 0);
}

}  // namespace moe_fuse
