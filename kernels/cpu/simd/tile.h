// The micro-kernel: some rows by some panels, summed in registers over one chunk.
#pragma once

#include "simd/chunk.h"
#include "simd/dots.h"

namespace moe_fuse {
namespace {

// A tile keeps a register for each sum and each operand along its shorter side, and needs two more.
constexpr bool FitsRegisters(int rows, int panels) {
  const int vectors = panels * kPanelVectors;
  return rows * vectors + (rows < vectors ? rows : vectors) + 2 <= kRegisters;
}

// Two multiply-add units of latency 4 need 8 independent sums. This gives 6 rows by 16 columns on AVX2 (12 sums) and
// NEON (24). AVX-512 has a choice: 6 by 64 takes the fewest loads, and 12 by 32 the least unpacking.
template <class Dot>
constexpr int TileRows() {
  if (Dot::kUnpacks && FitsRegisters(12, 2)) return 12;
  return FitsRegisters(6, 1) ? 6 : 2;
}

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

// kRows by kPanels sums, each in a register while a group is multiplied.
template <class Dot, int kRows, int kPanels>
class Tile {
 public:
  // Adds to `sums`, which holds the rows of one strip after another. A tile of one panel takes `panel` of the two.
  [[gnu::noinline]] static void Multiply(const WeightChunk& chunk, int panel, const RowChunk* rows, StripRow* sums) {
    Tile tile(chunk, kPanels == 1 ? panel : 0, rows, sums);
    for (int group = 0, left = chunk.steps, size = chunk.group_steps; left > 0; ++group, left -= size) {
      if (group * size == kChunk / Dot::kDepth) {
        group = 0;
        rows += kRows;
        tile.inputs_ = rows->values;
      }
      Sums products;
      Vectors scales;
      if constexpr (kScaled) tile.TakeScales(scales);
      Start(rows, group, products);
      tile.Steps(Min(left, size), products);
      tile.Finish(rows, group, scales, products);
    }
  }

 private:
  static constexpr int kVectors = kPanels * kPanelVectors;
  // A step of AVX2's tall tiles is so short that the loop's own instructions would slow it. Unrolled, the
  // 4-bit ones would spill.
  static constexpr int kUnroll = kLanes == 8 && kRows >= 5 && Dot::kDepth < 8 ? 2 : 1;
  static constexpr int kFetchedPanels = kPanels > 1 ? kPanels : 2;
  static constexpr bool kScaled = Dot::kMaxGroup > 0;
  using Sums = typename Dot::Sum[kRows][kVectors];
  using Vectors = Float[kVectors];

  MOE_FUSE_INLINE Tile(const WeightChunk& chunk, int panel, const RowChunk* rows, StripRow* sums)
      : panel_bytes_(chunk.panel_bytes),
        lanes_(chunk.first + panel * panel_bytes_),
        inputs_(rows->values),
        sums_(reinterpret_cast<float*>(sums) + panel * kPanelWidth),
        ahead_(chunk.ahead),
        groups_(chunk.groups) {
    if (kPanels > 4) ahead_.panel_bytes = panel_bytes_;  // the same, but the compiler cannot know
    ahead_.next += panel * chunk.steps * ahead_.step_bytes;
    groups_.scales.data += panel * groups_.scales.panel_bytes;
  }

  // The scales wait in memory: with a branch between Start() and Finish(), GCC would spill the sums in every step.
  MOE_FUSE_INLINE void TakeScales(Vectors& scales) {
    groups_.LoadScales(scales);
    KeepInMemory(scales);
    groups_.NextGroup();
    for (int64_t line = 0; line < ahead_.group_scale_bytes; line += 64) Prefetch(ahead_.scales + line);
    ahead_.scales += ahead_.group_scale_bytes;
  }

  MOE_FUSE_INLINE static void Start(const RowChunk* rows, int group, Sums& products) {
    MOE_FUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) products[r][v] = Dot::Start(rows[r].groups[group]);
    }
  }

  MOE_FUSE_INLINE void Steps(int steps, Sums& products) {
    const std::byte* end = inputs_ + steps * Dot::kParts * 4;
    if (kUnroll > 1 && !ahead_.every_panel && steps % kUnroll == 0) {
      do {
        MOE_FUSE_UNROLL
        for (int i = 0; i < kUnroll; ++i) {
          Prefetch(ahead_.next + i * ahead_.step_bytes);
          Step(products);
        }
        ahead_.next += kUnroll * ahead_.step_bytes;
      } while (inputs_ != end);
      return;
    }
    do {
      if (kPanels > 1 && ahead_.leap_from) {
        MOE_FUSE_UNROLL
        for (int panel = 0; panel < kPanels; ++panel) PrefetchNear(ahead_.next + panel * panel_bytes_);
        if (ahead_.next == ahead_.leap_from) ahead_.next = ahead_.leap_to;
      } else {
        Prefetch(ahead_.next);
        if (ahead_.every_panel) {
          MOE_FUSE_UNROLL
          for (int panel = 1; panel < kFetchedPanels; ++panel) Prefetch(ahead_.next + panel * ahead_.panel_bytes);
        }
      }
      ahead_.next += ahead_.step_bytes;
      Step(products);
    } while (inputs_ != end);
  }

  // Where the step has vector `v` of its weights.
  MOE_FUSE_INLINE const std::byte* Lanes(int v) const {
    return lanes_ + v / kPanelVectors * panel_bytes_ + v % kPanelVectors * kLanes * Dot::kLaneBytes;
  }

  MOE_FUSE_INLINE void Step(Sums& products) {
    if constexpr (!std::is_void_v<typename Dot::Shortcut>) {
      EveryByte codes;
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) codes.Show(Load<Int>(Lanes(v)), Dot::Shortcut::kNeededBits);
      ForgetLoads();
      if (codes.Holds()) [[likely]] {
        return StepWith<typename Dot::Shortcut>(products);
      }
    }
    StepWith<Dot>(products);
  }

  template <class Codes>
  MOE_FUSE_INLINE void StepWith(Sums& products) {
    MOE_FUSE_UNROLL
    for (int part = 0; part < Dot::kParts; ++part, inputs_ += 4) {
      MOE_FUSE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {  // the shorter side goes round fastest
        const int r = kRows < kVectors ? i % kRows : i / kVectors, v = kRows < kVectors ? i / kRows : i % kVectors;
        products[r][v] = Dot::Add(products[r][v], Codes::Weights(Lanes(v), part), inputs_ + r * sizeof(RowChunk));
      }
      if (3 * kVectors + kRows * kVectors > kRegisters) ForgetLoads();
    }
    lanes_ += kPanelWidth * Dot::kLaneBytes;
  }

  MOE_FUSE_INLINE void Finish(const RowChunk* rows, int group, const Vectors& scales, const Sums& products) {
    MOE_FUSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const RowGroup row = rows[r].groups[group];
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* sum = sums_ + (v * kLanes / kStripWidth * kRows + r) * kStripWidth + v * kLanes % kStripWidth;
        const Float total = Dot::Total(products[r][v], row);
        Store(kScaled ? Fma(total, scales[v], Load<Float>(sum)) : total + Load<Float>(sum), sum);
      }
    }
  }

  const int64_t panel_bytes_;
  const std::byte* lanes_;
  const std::byte* inputs_;
  float* const sums_;
  Lookahead ahead_;
  GroupScales groups_;
};

// Products assume the implied zero point. This adds what stored ones change, one multiply-add to a group.
inline void CorrectZeroPoints(const WeightChunk& chunk, int chunk_steps, float implied, int strips,
                              const RowChunk* first_rows, int count, StripRow* sums) {
  for (int column = 0; column < strips * kStripWidth; column += kLanes) {
    GroupScales groups = chunk.groups;
    const RowChunk* rows = first_rows;
    for (int left = chunk.steps; left > 0; left -= chunk_steps, rows += count) {
      const int group_count = (Min(left, chunk_steps) + chunk.group_steps - 1) / chunk.group_steps;
      Float shifts[kMaxGroups];
      for (int group = 0; group < group_count; ++group, groups.NextGroup()) {
        shifts[group] = groups.Offset(column / kLanes, implied) * groups.Scale(column / kLanes);
      }
      for (int r = 0; r < count; ++r) {
        float* sum = sums[column / kStripWidth * count + r].columns + column % kStripWidth;
        Float total = Load<Float>(sum);
        for (int g = 0; g < group_count; ++g) total = Fma(shifts[g], Splat(rows[r].groups[g].sum), total);
        Store(total, sum);
      }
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
  for (int panel = 0; panel < 2; panel += kPanels) Tile<Dot, kRows, kPanels>::Multiply(chunk, panel, rows, sums);
}

}  // namespace
}  // namespace moe_fuse
