// The micro-kernel: some rows by some panels, summed in registers over one chunk.
#pragma once

#include "simd/dots.h"

namespace moe_fuse {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;

// A tile keeps a register for each sum and each operand along its shorter side, and needs two more.
constexpr bool FitsRegisters(int rows, int panels) {
  const int vectors = panels * kPanelVectors;
  return rows * vectors + (rows < vectors ? rows : vectors) + 2 <= kRegisters;
}

// Two multiply-add units of latency 4 need 8 independent sums. This gives 6 rows by 16 columns on AVX2 (12 sums) and
// NEON (24). AVX-512 has a choice: 6 by 64 takes the fewest loads, and 12 by 32 the least unpacking.
template <class Dot>
constexpr int kTileRows = Dot::kUnpacks && FitsRegisters(12, 2) ? 12
                          : FitsRegisters(6, 1)                 ? 6
                                                                : 2;

// A short tile waits for memory, so it is made wide: each panel is a stream for the hardware's prefetcher, and one
// core reads a quarter faster from eight streams than from two.
constexpr int WidestTile(int rows) {
  int panels = 2 * kSpanStrips;
  while (panels > 1 && !FitsRegisters(rows, panels)) panels /= 2;
  return panels;
}

// The strips that a tile of this height covers. One that is half a strip wide is run twice.
constexpr int TileStrips(int rows) { return (WidestTile(rows) + 1) / 2; }

// One value for each column of a strip.
struct alignas(64) StripRow {
  float columns[kStripWidth];
};

// Memory to fetch while multiplying: one run of it, or one for each of the tile's panels.
struct Lookahead {
  const std::byte* next = nullptr;
  int step_bytes = 0;  // for each step multiplied
  bool every_panel = false;
  int64_t panel_bytes = 0;
  const std::byte* leap_from = nullptr;  // the first panel's last step
  const std::byte* leap_to = nullptr;
};

// The scales and zero points of a chunk's groups. A block of stored scales may cover several groups.
struct GroupScales {
  Panels scales, zero_points;
  int block_groups = 1;
  int group_in_block = 0;

  MOE_FUSE_INLINE Float Scale(int vector) const {
    const int64_t offset = vector / kPanelVectors * scales.panel_bytes;
    return LoadFloats(scales.type, scales.data + offset + vector % kPanelVectors * kLanes * SizeOf(scales.type));
  }

  MOE_FUSE_INLINE Float ZeroPoint(int vector, float implied) const {
    if (!zero_points.data) return Splat(implied);
    const int64_t offset = vector / kPanelVectors * zero_points.panel_bytes + vector % kPanelVectors * kLanes;
    return Convert<Float>(LoadBytes(zero_points.data + offset));
  }

  MOE_FUSE_INLINE void NextGroup() {
    if (++group_in_block < block_groups) return;
    group_in_block = 0;
    scales.data += kPanelWidth * SizeOf(scales.type);
    if (zero_points.data) zero_points.data += kPanelWidth;
  }
};

// One chunk of some neighbouring panels, in the form that a Dot takes.
struct WeightChunk {
  const std::byte* first;
  int64_t panel_bytes;
  int steps;
  int group_steps;
  GroupScales groups;
  Lookahead ahead;
};

// Adds to `sums`, which holds the tile's rows for one strip after another. A tile of one panel takes `first_panel`.
template <class Dot, int kRows, int kPanels>
[[gnu::noinline]] void MultiplyTile(const WeightChunk& chunk, int first_panel, const RowChunk* rows, StripRow* sums) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const int skipped = kPanels == 1 ? first_panel : 0, group_steps = chunk.group_steps;
  const int64_t panel_bytes = chunk.panel_bytes;
  const std::byte* lanes = chunk.first + skipped * panel_bytes;
  const std::byte* inputs = rows->values;
  Lookahead ahead = chunk.ahead;
  if (kPanels > 4) ahead.panel_bytes = panel_bytes;  // the same, but the compiler cannot know
  ahead.next += skipped * ahead.panel_bytes;
  GroupScales groups = chunk.groups;

  for (int group = 0, left = chunk.steps; left > 0; ++group, left -= group_steps) {
    typename Dot::Sum products[kRows][kVectors];
    Float zero_points[kVectors] = {};
    MOE_FUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (Dot::kSubtractsZeroPoints) zero_points[v] = groups.ZeroPoint(skipped * kPanelVectors + v, Dot::kZeroPoint);
      MOE_FUSE_UNROLL
      for (int r = 0; r < kRows; ++r) products[r][v] = Dot::Start(rows[r].groups[group]);
    }

    const std::byte* end = inputs + Min(left, group_steps) * Dot::kParts * 4;
    do {
      Prefetch(ahead.next);
      if (ahead.every_panel) [[unlikely]] {
        MOE_FUSE_UNROLL
        for (int panel = 1; panel < kPanels; ++panel) Prefetch(ahead.next + panel * ahead.panel_bytes);
        if (ahead.next == ahead.leap_from) ahead.next = ahead.leap_to;
      }
      MOE_FUSE_UNROLL
      for (int part = 0; part < Dot::kParts; ++part, inputs += 4) {
        MOE_FUSE_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) {  // the shorter side goes round fastest
          const int r = kRows < kVectors ? i % kRows : i / kVectors, v = kRows < kVectors ? i / kRows : i % kVectors;
          const int64_t offset = v / kPanelVectors * panel_bytes + v % kPanelVectors * kLanes * Dot::kLaneBytes;
          const auto weights = Dot::Weights(lanes + offset, part, zero_points[v]);
          products[r][v] = Dot::Add(products[r][v], weights, inputs + r * sizeof(RowChunk));
        }
        ForgetLoads();
      }
      lanes += kPanelWidth * Dot::kLaneBytes;
      ahead.next += ahead.step_bytes;
    } while (inputs != end);

    MOE_FUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int vector = skipped * kPanelVectors + v;
      Float scale = {};
      if constexpr (Dot::kMaxGroup > 0) {
        scale = groups.Scale(vector);
        const int next_tile_panel = skipped + v / kPanelVectors + Max(kPanels, 2);
        if (v % kPanelVectors == 0) Prefetch(groups.scales.data + next_tile_panel * groups.scales.panel_bytes);
      }
      MOE_FUSE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int strip = kPanels > 2 ? vector * kLanes / kStripWidth : 0;
        float* sum = sums[strip * kRows + r].columns + vector * kLanes - strip * kStripWidth;
        const Float total = Dot::Total(products[r][v], rows[r].groups[group]);
        Store(Dot::kMaxGroup > 0 ? Fma(total, scale, Load<Float>(sum)) : total + Load<Float>(sum), sum);
      }
    }
    if (Dot::kMaxGroup > 0) groups.NextGroup();
  }
}

// Integer products assume the implied zero point. This adds what stored ones change, one multiply-add to a group.
inline void CorrectZeroPoints(const WeightChunk& chunk, float implied, int strips, const RowChunk* rows, int count,
                              StripRow* sums) {
  const int group_count = (chunk.steps + chunk.group_steps - 1) / chunk.group_steps;
  for (int column = 0; column < strips * kStripWidth; column += kLanes) {
    Float shifts[kMaxGroups];
    GroupScales groups = chunk.groups;
    for (int group = 0; group < group_count; ++group, groups.NextGroup()) {
      shifts[group] = (implied - groups.ZeroPoint(column / kLanes, implied)) * groups.Scale(column / kLanes);
    }
    for (int r = 0; r < count; ++r) {
      float* sum = sums[column / kStripWidth * count + r].columns + column % kStripWidth;
      Float total = Load<Float>(sum);
      for (int group = 0; group < group_count; ++group)
        total = Fma(shifts[group], Splat(rows[r].groups[group].sum), total);
      Store(total, sum);
    }
  }
}

// Picks the tile for `count` rows, at most kRows, and for `strips`, a power of two up to TileStrips(count).
template <class Dot, int kRows, int kPanels = WidestTile(kRows)>
MOE_FUSE_INLINE void MultiplyRows(const WeightChunk& chunk, int strips, const RowChunk* rows, int count,
                                  StripRow* sums) {
  if constexpr (kRows > 1 && kPanels == WidestTile(kRows)) {
    if (count < kRows) return MultiplyRows<Dot, kRows - 1>(chunk, strips, rows, count, sums);
  }
  if constexpr (kPanels > 2) {
    if (2 * strips < kPanels) return MultiplyRows<Dot, kRows, kPanels / 2>(chunk, strips, rows, count, sums);
  }
  for (int panel = 0; panel < 2; panel += kPanels) MultiplyTile<Dot, kRows, kPanels>(chunk, panel, rows, sums);
}

}  // namespace
}  // namespace moe_fuse
