// Sources of weights. Each turns a chunk of a stored strip into what its Dot takes: in place where it can, and
// otherwise through scratch memory, which pays when many rows share the work.
#pragma once

#include "simd/tile.h"

namespace moe_fuse {
namespace {

struct WeightScratch {
  GroupScales scales[kMaxGroups];
  std::byte decoded[2][kChunk * kPanelWidth * sizeof(float)];
};

struct ChunkPlace {
  int64_t expert;
  int strip;
  int first;  // input
  int depth;  // inputs
};

// The row of an expert's plain matrix at which a panel starts, and how many of its 16 rows exist.
struct PanelRows {
  int64_t first;
  int64_t count;
};

inline PanelRows RowsOfPanel(const GroupedMatmul& op, int64_t expert, int strip, int panel) {
  const int64_t output = (op.gated ? strip : 2 * strip + panel) * kPanelWidth;
  const int64_t half = op.gated ? 2 * expert + panel : expert;
  return {half * op.out_features + output, Min<int64_t>(kPanelWidth, op.out_features - output)};
}

MOE_FUSE_INLINE const std::byte* StripOf(const MatmulJob& job, const Panels& panels, const ChunkPlace& place) {
  return panels.data + (place.expert * job.strips + place.strip) * 2 * panels.panel_bytes;
}

// A chunk as it is stored, with no scales yet.
template <class Dot>
MOE_FUSE_INLINE WeightChunk StoredChunk(const MatmulJob& job, const ChunkPlace& place, const WeightScratch& scratch) {
  constexpr int kStepBytes = kPanelWidth * Dot::kLaneBytes;
  const int64_t panel_bytes = job.weights.panel_bytes;
  const std::byte* first = StripOf(job, job.weights, place) + int64_t{place.first} / Dot::kDepth * kStepBytes;
  const int steps = (place.depth + Dot::kDepth - 1) / Dot::kDepth;
  // After a strip's last chunk, step over its second panel to reach the next strip.
  const bool last = place.first + place.depth == job.op.in_features;
  const std::byte* next = first + steps * kStepBytes + (last ? panel_bytes : 0);
  return {first, panel_bytes, steps, steps, scratch.scales, {next, panel_bytes, kStepBytes}};
}

inline WeightChunk DecodedChunk(const WeightScratch& scratch, int steps, Lookahead ahead) {
  return {scratch.decoded[0], sizeof scratch.decoded[0], steps, steps, scratch.scales, ahead};
}

// Reads the scales and zero points of one block, and fetches those that the next strip will want.
MOE_FUSE_INLINE void ReadScales(const MatmulJob& job, const ChunkPlace& place, int64_t block, float code_offset,
                                GroupScales& to) {
  const Panels &scales = job.scales, &zero_points = job.zero_points;
  const int64_t size = SizeOf(scales.type);
  MOE_FUSE_UNROLL
  for (int panel = 0; panel < 2; ++panel) {
    const std::byte* from = StripOf(job, scales, place) + panel * scales.panel_bytes + block * kPanelWidth * size;
    __builtin_prefetch(from + 2 * scales.panel_bytes);
    MOE_FUSE_UNROLL
    for (int i = 0; i < kPanelWidth; i += kLanes) {
      Float zero_point = Splat(job.op.bits == 8 ? 128 : 8);
      if (zero_points.data) {
        const int64_t offset = panel * zero_points.panel_bytes + block * kPanelWidth + i;
        const auto bytes = Load<Vector<uint8_t>>(StripOf(job, zero_points, place) + offset);
        zero_point = Convert<Float>(Convert<Int>(Convert<Vector<uint16_t>>(bytes)));
      }
      Store(LoadFloats(scales.type, from + i * size), to.scale.columns + panel * kPanelWidth + i);
      Store(zero_point - code_offset, to.zero_point.columns + panel * kPanelWidth + i);
    }
  }
}

// Whether blocks of scales can be cut into groups.
inline bool HasRegularBlocks(const GroupedMatmul& op) {
  return op.block_size % kMinGroup == 0 || op.block_size >= op.in_features;
}

template <class StoredDot>
struct InPlace {
  using Dot = StoredDot;

  static int GroupSize(const GroupedMatmul& op) {
    int size = Max(Dot::kMaxGroup, kMinGroup);
    while (size > kMinGroup && op.block_size < op.in_features && op.block_size % size != 0) size /= 2;
    return size;
  }

  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, int group_size, WeightScratch& scratch) {
    WeightChunk chunk = StoredChunk<Dot>(job, place, scratch);
    if constexpr (Dot::kMaxGroup > 0) {
      chunk.group_steps = group_size / Dot::kDepth;
      int64_t block = place.first / job.op.block_size;
      for (int group = 0; group * group_size < place.depth; ++group) {
        if (place.first + group * group_size >= (block + 1) * job.op.block_size) ++block;
        ReadScales(job, place, block, Dot::kCodeOffset, scratch.scales[group]);
      }
    }
    return chunk;
  }
};

struct ThroughFloat32 {
  using Dot = Float32Weights;
  static int GroupSize(const GroupedMatmul&) { return kMinGroup; }
};

// Quantised weights of any block size, to their exact values.
template <int kBits>
struct Dequantised : ThroughFloat32 {
  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, int, WeightScratch& scratch) {
    using Codes = CodesAsFloats<kBits>;
    const WeightChunk stored = StoredChunk<Codes>(job, place, scratch);
    GroupScales scales;
    for (int64_t k = 0, block = place.first / job.op.block_size; k < place.depth; ++block) {
      ReadScales(job, place, block, 0, scales);
      for (const int64_t end = Min<int64_t>(place.depth, (block + 1) * job.op.block_size - place.first); k < end; ++k) {
        MOE_FUSE_UNROLL
        for (int column = 0; column < kStripWidth; column += kLanes) {
          const int panel = column / kPanelWidth, lane = column % kPanelWidth;
          const std::byte* lanes =
              stored.first + panel * stored.panel_bytes + (k / Codes::kDepth * kPanelWidth + lane) * 4;
          const Float codes = Codes::Weights(lanes, k % Codes::kDepth, Load<Float>(scales.zero_point.columns + column));
          Store(codes * Load<Float>(scales.scale.columns + column),
                scratch.decoded[panel] + (k * kPanelWidth + lane) * 4);
        }
      }
    }
    Lookahead ahead = stored.ahead;
    ahead.step_bytes /= Codes::kDepth;
    return DecodedChunk(scratch, place.depth, ahead);
  }
};

// Plain [N,K] weights, transposed into panels.
struct Transposed : ThroughFloat32 {
  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, int, WeightScratch& scratch) {
    const Type type = job.weights.type;
    const int64_t row_bytes = job.op.in_features * SizeOf(type);
    for (int panel = 0; panel < 2; ++panel) {
      const PanelRows rows = RowsOfPanel(job.op, place.expert, place.strip, panel);
      for (int column = 0; column < kPanelWidth; column += 4) {
        const std::byte* from[4];
        for (int i = 0; i < 4; ++i) {  // columns past the edge repeat the last, and are never stored
          const int64_t row = rows.first + Min<int64_t>(column + i, rows.count - 1);
          from[i] = job.weights.data + row * row_bytes + place.first * SizeOf(type);
        }
        TransposeFour(type, from, place.depth, scratch.decoded[panel] + column * sizeof(float));
      }
    }
    return DecodedChunk(scratch, place.depth, {scratch.decoded[0], 0, 0});
  }

  static void TransposeFour(Type type, const std::byte* const from[4], int depth, std::byte* to) {
    using Four = Vector<float, 4>;
    const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
    const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
    for (int k = 0; k < depth; k += kLanes) {
      Four rows[4][kLanes / 4];
      MOE_FUSE_UNROLL
      for (int i = 0; i < 4; ++i) Store(LoadFloats(type, from[i] + k * SizeOf(type), depth - k), rows[i]);
      MOE_FUSE_UNROLL
      for (int j = 0; j < kLanes / 4; ++j) {
        const Four even[2] = {low(rows[0][j], rows[2][j]), high(rows[0][j], rows[2][j])};
        const Four odd[2] = {low(rows[1][j], rows[3][j]), high(rows[1][j], rows[3][j])};
        MOE_FUSE_UNROLL
        for (int i = 0; i < 4; ++i, to += kPanelWidth * sizeof(float)) {
          Store(i % 2 ? high(even[i / 2], odd[i / 2]) : low(even[i / 2], odd[i / 2]), to);
        }
      }
    }
  }
};

#if defined(MOE_FUSE_X86) && !defined(MOE_FUSE_BF16_DOT)
// `compute=bf16` without the instruction: both operands become 13-bit integers with a scale for every 128 inputs.
// A group's error is then about that of bfloat16 when one value towers over the rest, and otherwise smaller.
struct Bfloat16AsWords {
  using Dot = WordDot<2>;
  static int GroupSize(const GroupedMatmul&) { return Dot::kMaxGroup; }

  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, int group_size, WeightScratch& scratch) {
    const WeightChunk stored = StoredChunk<Bfloat16Weights>(job, place, scratch);
    WeightChunk chunk = DecodedChunk(scratch, stored.steps, stored.ahead);
    chunk.group_steps = group_size / Dot::kDepth;
    for (int step = 0; step < chunk.steps; step += chunk.group_steps) {
      const int steps = Min(chunk.group_steps, chunk.steps - step);
      for (int column = 0; column < kStripWidth; column += kLanes) {
        const int panel = column / kPanelWidth, offset = (step * kPanelWidth + column % kPanelWidth) * 4;
        const Float scale =
            Quantise(stored.first + panel * stored.panel_bytes + offset, steps, scratch.decoded[panel] + offset);
        Store(scale, scratch.scales[step / chunk.group_steps].scale.columns + column);
      }
    }
    return chunk;
  }

  // Converts one vector of columns, and returns their scales.
  static Float Quantise(const std::byte* from, int steps, std::byte* to) {
    using Words = Vector<int16_t, 2 * kLanes>;
    constexpr int kStepBytes = kPanelWidth * 4;
    Words largest = {};
    for (int step = 0; step < steps; ++step) largest = Max(largest, Load<Words>(from + step * kStepBytes) & 0x7FFF);
    const Int pairs = BitCast<Int>(largest);
    const Float magnitude = Max(BitCast<Float>(Max(pairs << 16, pairs >> 16 << 16)), Splat(kSmallestMagnitude));

    const Float factor = kInt16Limit / magnitude;
    for (int step = 0; step < steps; ++step) {
      const auto round = [&](int part) {  // only the low half is used, so kRounder's own bits can stay
        return BitCast<Bits>(
            Fma(Bfloat16Weights::Weights(from + step * kStepBytes, part, Float{}), factor, Splat(kRounder)));
      };
      Store((round(0) & 0xFFFF) | round(1) << 16, to + step * kStepBytes);
    }
    return magnitude / kInt16Limit;
  }
};
#endif

}  // namespace
}  // namespace moe_fuse
