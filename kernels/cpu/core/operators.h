// The operators of docs/operators.md. Each struct holds one node's attributes.
//
// Run() keeps no state, so it may be called from many threads at once. It throws NodeError for a malformed node.
#pragma once

#include <limits>

#include "core/tensor.h"

namespace moe_fuse {

struct Level;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Scoring { kSoftmax, kSigmoid, kNone };
enum class SelectOn { kScores, kLogits };
enum class GroupMask { kExclude, kZero };

struct Router {
  enum Input { kLogits, kSelectionBias, kExpertScale };

  int64_t experts = 0;
  int64_t k = 0;
  Scoring scoring = Scoring::kSoftmax;
  SelectOn select_on = SelectOn::kScores;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  int64_t group_top = 1;
  GroupMask group_mask = GroupMask::kExclude;
  bool normalize = false;
  float epsilon = 0;
  float min_sum = -kInfinity;
  float scale = 1;

  void Run(const Level& level, Host& host) const;
};

struct Dispatch {
  enum Input { kIds };

  int64_t experts = 0;

  void Run(const Level& level, Host& host) const;
};

enum class Activation { kNone, kRelu, kRelu2, kSilu, kGelu, kGeluTanh, kSigmoid, kTanh };
enum class Layout { kPlain, kPanels, kFp8Panels, kMxfp4Panels };
// No attribute spells kInt16. It is kInt8 with more precise inputs, where the level has the instructions.
enum class Compute { kFp32, kBf16, kInt8, kInt16 };

struct GroupedMatmul {
  enum Input { kX, kWeights, kOffsets, kOrder, kMix, kBias, kScales, kZeroPoints };

  int64_t in_features = 0;
  int64_t out_features = 0;
  int64_t k = 1;
  Activation activation = Activation::kNone;
  float alpha = 1;
  bool gated = false;
  float gate_max = kInfinity;
  float up_min = -kInfinity;
  float up_max = kInfinity;
  float up_offset = 0;
  Layout weight_layout = Layout::kPlain;
  int64_t bits = 0;
  int64_t block_size = 0;
  Compute compute = Compute::kFp32;

  void Run(const Level& level, Host& host) const;
};

struct DenseMatmul {
  enum Input { kX, kWeights, kScales };

  int64_t in_features = 0;
  int64_t out_features = 0;
  Layout weight_layout = Layout::kPanels;  // a chain multiplies a router's gate as it is stored
  int64_t bits = 0;
  int64_t block_size = 0;
  Compute compute = Compute::kFp32;

  void Run(const Level& level, Host& host) const;
};

struct DenseGather {
  enum Input { kIds, kWeights, kScales };

  int64_t rows = 0;
  int64_t width = 0;
  int64_t bits = 0;
  int64_t block_size = 0;

  void Run(const Level& level, Host& host) const;
};

struct CachedAttention {
  enum Input { kQuery, kKey, kValue, kPastKeys, kPastValues, kVisible, kCos, kSin, kSinks };

  float scale = 1;
  int64_t window = 0;

  void Run(const Level& level, Host& host) const;
};

struct Combine {
  enum Input { kRows, kInverse, kMix };

  void Run(const Level& level, Host& host) const;
};

}  // namespace moe_fuse
