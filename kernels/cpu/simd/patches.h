// What comes before and after a tile's products: the bias, the activation and the store.
#pragma once

#include "simd/activations.h"
#include "simd/weights.h"

namespace moe_fuse {
namespace {

// Some rows of a block, by one strip.
struct Patch {
  int64_t expert;
  int strip;
  int64_t first_row;
  int rows;
  StripRow* sums;
};

inline void StartFromBias(const MatmulJob& job, const Patch& patch) {
  StripRow bias = {};
  for (int panel = 0; job.bias && panel < 2; ++panel) {
    const PanelRows rows = RowsOfPanel(job.op, patch.expert, patch.strip, panel);
    for (int i = 0; i < rows.count; ++i) bias.columns[panel * kPanelWidth + i] = job.bias[rows.first + i];
  }
  StripRow* sums = patch.sums;
  for (int row = 0, rows = patch.rows; row < rows; ++row) {
    MOE_FUSE_UNROLL
    for (int i = 0; i < kStripWidth; i += kLanes) Store(Load<Float>(bias.columns + i), sums[row].columns + i);
  }
}

inline void PrefetchOutput(const MatmulJob& job, const Patch& patch) {
  const int64_t width = job.op.gated ? kPanelWidth : kStripWidth, size = SizeOf(job.type);
  for (int row = 0; row < patch.rows; ++row) {
    std::byte* y = job.y + ((patch.first_row + row) * job.op.out_features + patch.strip * width) * size;
    for (int i = 0; i < width * size; i += 64) Prefetch(y + i);
  }
}

// `activate` is given the address of a vector of sums.
template <class Activator>
MOE_FUSE_INLINE void StorePatch(const MatmulJob& job, const Patch& patch, Type type, Activator activate) {
  const int64_t outputs = job.op.out_features;  // copies, so that stores cannot alias them
  const bool streams = job.streams_output;
  const auto [expert, strip, first_row, rows, sums] = patch;
  const int64_t width = job.op.gated ? kPanelWidth : kStripWidth, count = Min(width, outputs - strip * width);
  std::byte* y = job.y + (first_row * outputs + strip * width) * SizeOf(type);
  for (int row = 0; row < rows; ++row, y += outputs * SizeOf(type)) {
    for (int i = 0; i < count; i += kLanes) {
      const Float value = activate(sums[row].columns + i);
      if (streams) {
        StoreStreaming(value, y + i * sizeof(float));
      } else {
        StoreFloats(type, value, y + i * SizeOf(type), count - i);
      }
    }
  }
}

inline void ActivateAndStore(const MatmulJob& job, const Patch& patch) {
  const GroupedMatmul& op = job.op;
  if (job.type == Type::kFloat32 && !op.gated && op.activation == Activation::kNone && op.gate_max == kInfinity) {
    return StorePatch(job, patch, Type::kFloat32, [](const float* sums) { return Load<Float>(sums); });
  }
  StorePatch(job, patch, job.type, [op](const float* gate) __attribute__((always_inline)) {
    return op.gated ? ActivateGated(op, Load<Float>(gate), Load<Float>(gate + kPanelWidth))
                    : Activate(op, Load<Float>(gate));
  });
}

}  // namespace
}  // namespace moe_fuse
