// What a tile is given to multiply: weights, their scales, and the memory that will be wanted next.
#pragma once

#include "simd/rows.h"

namespace moe_fuse {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;

// Memory to fetch while multiplying: one run of it, or one for each of the tile's panels.
struct Lookahead {
  const std::byte* next = nullptr;
  int64_t step_bytes = 0;  // for each step multiplied
  bool every_panel = false;
  int64_t panel_bytes = 0;
  // Only for a stream. From the first panel's last step, `next` moves on to the panels of the following tile.
  const std::byte* leap_from = nullptr;
  const std::byte* leap_to = nullptr;
  const std::byte* scales = nullptr;
  int64_t group_scale_bytes = 0;
};

// The scales and zero points of a chunk's groups. A block of stored scales may cover several groups.
struct GroupScales {
  Panels scales, zero_points;
  int block_groups = 1;
  int group_in_block = 0;

  MOE_FUSE_INLINE Float Scale(Type type, int vector) const {
    const int64_t offset = vector / kPanelVectors * scales.panel_bytes;
    const std::byte* from = scales.data + offset + vector % kPanelVectors * kLanes * SizeOf(type);
    return type == Type::kUint8 ? BitCast<Float>(LoadBytes(from) << 23) : LoadFloats(type, from);  // a byte is E8M0
  }
  MOE_FUSE_INLINE Float Scale(int vector) const { return Scale(scales.type, vector); }

  // Asks for the type once.
  template <int kVectors>
  MOE_FUSE_INLINE void LoadScales(Float (&to)[kVectors]) const {
    const auto load = [&](Type type) __attribute__((always_inline)) {
      MOE_FUSE_UNROLL
      for (int v = 0; v < kVectors; ++v) to[v] = Scale(type, v);
    };
    if (scales.type == Type::kBfloat16) return load(Type::kBfloat16);
    if (scales.type == Type::kUint8) return load(Type::kUint8);
    scales.type == Type::kFloat32 ? load(Type::kFloat32) : load(Type::kFloat16);
  }

  // What the stored zero points add to codes that had the implied one taken off.
  MOE_FUSE_INLINE Float Offset(int vector, float implied) const {
    if (!zero_points.data) return Float{};
    const int64_t offset = vector / kPanelVectors * zero_points.panel_bytes + vector % kPanelVectors * kLanes;
    return implied - Convert<Float>(LoadBytes(zero_points.data + offset));
  }

  MOE_FUSE_INLINE void NextGroup() {
    if (++group_in_block < block_groups) return;
    group_in_block = 0;
    scales.data += kPanelWidth * SizeOf(scales.type);
    if (zero_points.data) zero_points.data += kPanelWidth;
  }
};

// One chunk of some neighbouring panels, or for a stream all their chunks, in the form that a Dot takes.
struct WeightChunk {
  const std::byte* first;
  int64_t panel_bytes;
  int steps;
  int group_steps;
  GroupScales groups;
  Lookahead ahead;
};

}  // namespace
}  // namespace moe_fuse
