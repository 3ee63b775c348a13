// The micro-kernel: some rows by one or two panels, summed in registers over one chunk.
#pragma once

#include "simd/dots.h"

namespace moe_fuse {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;

// A tile keeps a register for each sum and each vector of weights, one for the input and one spare.
constexpr bool FitsRegisters(int rows, int panels) { return (rows + 1) * panels * kPanelVectors + 2 <= kRegisters; }

// Two multiply-add units of latency 4 need 8 independent sums, and every further row shares the weights' unpacking.
// This gives 6 rows by 16 columns on AVX2 (12 sums) and NEON (24), and 12 by 32 on AVX-512 (24).
constexpr int kTileRows = FitsRegisters(12, 2) ? 12 : (kRegisters - 2) / kPanelVectors - 1;

// One value for each column of a strip.
struct alignas(64) StripRow {
  float columns[kStripWidth];
};

struct GroupScales {
  StripRow scale, zero_point;
};

// Memory to fetch while multiplying, so that the next chunk is in cache when its turn comes.
struct Lookahead {
  const std::byte* first;
  int64_t panel_bytes;
  int step_bytes;  // for each step multiplied
};

// One chunk of one strip, in the form that a Dot takes.
struct WeightChunk {
  const std::byte* first;
  int64_t panel_bytes;
  int steps;
  int group_steps;
  const GroupScales* scales;
  Lookahead ahead;
};

template <class Dot>
MOE_FUSE_INLINE Float AddGroup(Float sum, typename Dot::Sum products, const WeightChunk& chunk, const RowChunk& row,
                               int group, int column) {
  Float total = Dot::Total(products);
  if constexpr (Dot::kMaxGroup == 0) {
    return sum + total;
  } else {
    const GroupScales& weights = chunk.scales[group];
    if constexpr (Dot::kEncoding != Encoding::kFloat32) total *= row.groups[group].scale;
    if constexpr (Dot::kKeepsZeroPoint) {
      total = Fma(-Load<Float>(weights.zero_point.columns + column), Splat(row.groups[group].sum), total);
    }
    return Fma(total, Load<Float>(weights.scale.columns + column), sum);
  }
}

template <class Dot, int kRows, int kPanels>
[[gnu::noinline]] void MultiplyTile(const WeightChunk chunk, int first_panel, const RowChunk* rows, StripRow* sums) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const int first_column = first_panel * kPanelWidth;
  const std::byte* lanes = chunk.first + first_panel * chunk.panel_bytes;
  const std::byte* ahead = chunk.ahead.first + first_panel * chunk.ahead.panel_bytes;
  const std::byte* inputs = reinterpret_cast<const std::byte*>(rows);

  for (int group = 0, left = chunk.steps; left > 0; ++group, left -= chunk.group_steps) {
    typename Dot::Sum products[kRows][kVectors] = {};
    const float* zero_points = chunk.scales[group].zero_point.columns + first_column;
    int steps = Min(left, chunk.group_steps);
    do {
      MOE_FUSE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) __builtin_prefetch(ahead + panel * chunk.ahead.panel_bytes, 0, 2);
      MOE_FUSE_UNROLL
      for (int part = 0; part < Dot::kParts; ++part, inputs += 4) {
        decltype(Dot::Weights(lanes, part, Float{})) weights[kVectors];
        MOE_FUSE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const int64_t offset = v / kPanelVectors * chunk.panel_bytes + v % kPanelVectors * kLanes * Dot::kLaneBytes;
          weights[v] = Dot::Weights(lanes + offset, part, Load<Float>(zero_points + v * kLanes));
        }
        MOE_FUSE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          MOE_FUSE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            products[r][v] = Dot::Add(products[r][v], weights[v], inputs + r * sizeof(RowChunk));
          }
        }
      }
      lanes += kPanelWidth * Dot::kLaneBytes;
      ahead += chunk.ahead.step_bytes;
    } while (--steps > 0);

    MOE_FUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int column = first_column + v * kLanes;
        float* sum = sums[r].columns + column;
        Store(AddGroup<Dot>(Load<Float>(sum), products[r][v], chunk, rows[r], group, column), sum);
      }
    }
  }
}

// Multiplies `count` rows, at most kRows, by both panels.
template <class Dot, int kRows>
MOE_FUSE_INLINE void MultiplyTiles(const WeightChunk& chunk, const RowChunk* rows, int count, StripRow* sums) {
  if constexpr (kRows > 1) {
    if (count < kRows) return MultiplyTiles<Dot, kRows - 1>(chunk, rows, count, sums);
  }
  constexpr int kPanels = FitsRegisters(kRows, 2) ? 2 : 1;
  for (int panel = 0; panel < 2; panel += kPanels) MultiplyTile<Dot, kRows, kPanels>(chunk, panel, rows, sums);
}

// Adds a chunk's products to `sums`. Tiles are of nearly equal height, since a short one is slow, and each fetches
// its share of the next chunk, so that memory is busy throughout.
template <class Dot, int kMaxRows>
void MultiplyChunk(WeightChunk chunk, const RowChunk* rows, int count, StripRow* sums) {
  int tiles = (count + kMaxRows - 1) / kMaxRows;
  chunk.ahead.step_bytes = (chunk.ahead.step_bytes + tiles - 1) / tiles;
  for (int row = 0; tiles > 0; --tiles) {
    const int height = (count - row) / tiles;
    MultiplyTiles<Dot, kMaxRows>(chunk, rows + row, height, sums + row);
    chunk.ahead.first += chunk.ahead.step_bytes * chunk.steps;
    row += height;
  }
}

}  // namespace
}  // namespace moe_fuse
