// Sources of weights. Each turns a chunk of a stored strip into what its Dot takes: in place where it can, and
// otherwise through scratch memory, which pays when many rows share the work.
#pragma once

#include "simd/tile.h"

namespace moe_fuse {
namespace {

// One chunk of the strips of one tall tile.
struct alignas(64) WeightScratch {
  static constexpr int kPanels = 2 * TileStrips(TileRows<Float32Weights>());
  std::byte decoded[kPanels][kChunk * kPanelWidth * sizeof(float)];
  float scales[kPanels][kMaxGroups][kPanelWidth];
};

struct ChunkPlace {
  int64_t expert;
  int strip, strips;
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

template <class Dot>
MOE_FUSE_INLINE const std::byte* StoredLanes(const MatmulJob& job, const ChunkPlace& place) {
  return StripOf(job, job.weights, place) + int64_t{place.first} / Dot::kDepth * kPanelWidth * Dot::kLaneBytes;
}

// A chunk as it is stored, with no scales yet. While it is multiplied, the chunk at `next` is fetched.
template <class Dot>
MOE_FUSE_INLINE WeightChunk StoredChunk(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace& next) {
  const int64_t panel_bytes = job.weights.panel_bytes;
  const int steps = (place.depth + Dot::kDepth - 1) / Dot::kDepth;
  const Lookahead ahead = {StoredLanes<Dot>(job, next), kPanelWidth * Dot::kLaneBytes, true, panel_bytes};
  return {StoredLanes<Dot>(job, place), panel_bytes, steps, kChunk / Dot::kDepth, {}, ahead};
}

inline WeightChunk DecodedChunk(const WeightScratch& scratch, int steps, Lookahead ahead) {
  return {scratch.decoded[0], sizeof scratch.decoded[0], steps, steps, {}, ahead};
}

// From the block that the chunk starts in.
MOE_FUSE_INLINE GroupScales StoredScales(const MatmulJob& job, const ChunkPlace& place, int group_size) {
  const int block_size = static_cast<int>(job.op.block_size);
  const auto at_block = [&](Panels panels) {
    const int64_t offset = place.first / block_size * kPanelWidth * SizeOf(panels.type);
    if (panels.data) panels.data = StripOf(job, panels, place) + offset;
    return panels;
  };
  return {at_block(job.scales), at_block(job.zero_points), (block_size + group_size - 1) / group_size,
          place.first % block_size / group_size};
}

// Fetches the share of the following strips' scales that this chunk is of its own.
MOE_FUSE_INLINE void PrefetchScales(const MatmulJob& job, const ChunkPlace& place, const GroupScales& groups) {
  const int64_t panels = 2 * place.strips, block_bytes = panels * kPanelWidth * SizeOf(job.scales.type);
  const std::byte* own = StripOf(job, job.scales, place);
  const std::byte* next = own + panels * (job.scales.panel_bytes + (groups.scales.data - own));
  const int64_t bytes = CeilDiv(place.depth, job.op.block_size) * block_bytes;
  for (int64_t line = 0; line < bytes; line += 64) Prefetch(next + line);
}

// Whether blocks of scales can be cut into groups.
inline bool HasRegularBlocks(const GroupedMatmul& op) {
  return op.block_size % kMinGroup == 0 || op.block_size >= op.in_features;
}

template <class StoredDot>
struct InPlace {
  using Dot = StoredDot;
  static constexpr bool kInPlace = true;

  static int GroupSize(const GroupedMatmul& op) {
    int size = Max(Dot::kMaxGroup, kMinGroup);
    while (size > kMinGroup && op.block_size < op.in_features && op.block_size % size != 0) size /= 2;
    return size;
  }

  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace& next, int group_size,
                          WeightScratch&) {
    const WeightChunk chunk = View(job, place, next, group_size);
    if constexpr (Dot::kMaxGroup > 0) PrefetchScales(job, place, chunk.groups);
    return chunk;
  }

  // The strips' whole depth, for a tile that reads each weight once, straight from memory.
  MOE_FUSE_INLINE static WeightChunk Stream(const MatmulJob& job, const ChunkPlace& place, int group_size) {
    // Far enough to hide the latency at a page's start, and near enough to leave the rest to the hardware.
    constexpr int kLeadBytes = 2048;  // for a tile of one strip
    WeightChunk chunk = View(job, place, place, group_size);
    Lookahead& ahead = chunk.ahead;
    const int64_t leap = (2 * place.strips - 1) * chunk.panel_bytes;
    ahead.leap_from = chunk.first + chunk.panel_bytes - ahead.step_bytes;
    ahead.leap_to = ahead.leap_from + leap;
    ahead.next += kLeadBytes / place.strips;
    if (ahead.next > ahead.leap_from) ahead.next = ahead.leap_to + ahead.step_bytes;
    if constexpr (Dot::kMaxGroup > 0) {
      const int block_bytes = 2 * place.strips * kPanelWidth * static_cast<int>(SizeOf(job.scales.type));
      ahead.scales = chunk.groups.scales.data + 2 * place.strips * job.scales.panel_bytes;
      ahead.group_scale_bytes = (block_bytes - 1) / chunk.groups.block_groups + 1;
    }
    return chunk;
  }

  MOE_FUSE_INLINE static WeightChunk View(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace& next,
                                          int group_size) {
    WeightChunk chunk = StoredChunk<Dot>(job, place, next);
    if constexpr (Dot::kMaxGroup > 0) {
      chunk.group_steps = group_size / Dot::kDepth;
      chunk.groups = StoredScales(job, place, group_size);
    }
    return chunk;
  }
};

struct ThroughFloat32 {
  using Dot = Float32Weights;
  static constexpr bool kInPlace = false;
  static int GroupSize(const GroupedMatmul&) { return kMinGroup; }
};

// Quantised weights of any block size, to their exact values.
template <class Codes>
struct Dequantised : ThroughFloat32 {
  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace& next, int,
                          WeightScratch& scratch) {
    const WeightChunk stored = StoredChunk<Codes>(job, place, next);
    const int block_size = static_cast<int>(job.op.block_size);
    for (int column = 0; column < place.strips * kStripWidth; column += kLanes) {
      const int panel = column / kPanelWidth, offset = column % kPanelWidth * 4;
      GroupScales blocks = StoredScales(job, place, block_size);
      for (int k = 0; k < place.depth; blocks.NextGroup()) {
        const int end = Min(place.depth, k + block_size - (place.first + k) % block_size);
        Decode(stored.first + panel * stored.panel_bytes + offset, k, end, blocks.Scale(column / kLanes),
               blocks.Offset(column / kLanes, Codes::kZeroPoint), scratch.decoded[panel] + offset);
        k = end;
      }
    }
    Lookahead ahead = stored.ahead;
    ahead.step_bytes /= Codes::kDepth;
    return DecodedChunk(scratch, place.depth, ahead);
  }

  // One vector of columns, from input `k` up to `end`.
  MOE_FUSE_INLINE static void Decode(const std::byte* from, int k, int end, Float scale, Float offset, std::byte* to) {
    constexpr int kStepBytes = kPanelWidth * 4;
    const auto decode = [&](int step, int part) {
      const Float stored = Codes::Weights(from + step * kStepBytes, part);
      const Float codes = Codes::kZeroPoint ? stored + offset : Codes::Total(stored, {});
      Store(codes * scale, to + (step * Codes::kDepth + part) * kStepBytes);
    };
    while (k < end) {
      if (k % Codes::kDepth == 0 && k + Codes::kDepth <= end) {
        MOE_FUSE_UNROLL
        for (int part = 0; part < Codes::kDepth; ++part) decode(k / Codes::kDepth, part);
        k += Codes::kDepth;
      } else {
        decode(k / Codes::kDepth, k % Codes::kDepth);
        ++k;
      }
    }
  }
};

// Plain [N,K] weights, transposed into panels.
struct Transposed : ThroughFloat32 {
  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace&, int,
                          WeightScratch& scratch) {
    const Type type = job.weights.type;
    const int64_t row_bytes = job.op.in_features * SizeOf(type);
    for (int panel = 0; panel < 2 * place.strips; ++panel) {
      const PanelRows rows = RowsOfPanel(job.op, place.expert, place.strip + panel / 2, panel % 2);
      for (int column = 0; column < kPanelWidth; column += 4) {
        const std::byte* from[4];
        for (int i = 0; i < 4; ++i) {  // columns past the edge repeat the last, and are never stored
          const int64_t row = rows.first + Min<int64_t>(column + i, rows.count - 1);
          from[i] = job.weights.data + row * row_bytes + place.first * SizeOf(type);
        }
        TransposeFour(type, from, row_bytes, place.depth, scratch.decoded[panel] + column * sizeof(float));
      }
    }
    return DecodedChunk(scratch, place.depth, {scratch.decoded[0]});
  }

  static void TransposeFour(Type type, const std::byte* const from[4], int64_t row_bytes, int depth, std::byte* to) {
    using Four = Vector<float, 4>;
    const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
    const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
    for (int k = 0; k < depth; k += kLanes) {
      Four rows[4][kLanes / 4];
      MOE_FUSE_UNROLL
      for (int i = 0; i < 4; ++i) Prefetch(from[i] + 4 * row_bytes + k * SizeOf(type));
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
  using Dot = WordDot<0, 2>;
  static constexpr bool kInPlace = false;
  static int GroupSize(const GroupedMatmul&) { return Dot::kMaxGroup; }

  static WeightChunk Read(const MatmulJob& job, const ChunkPlace& place, const ChunkPlace& next, int group_size,
                          WeightScratch& scratch) {
    const WeightChunk stored = StoredChunk<Bfloat16Weights>(job, place, next);
    WeightChunk chunk = DecodedChunk(scratch, stored.steps, stored.ahead);
    chunk.group_steps = group_size / Dot::kDepth;
    chunk.groups.scales = {reinterpret_cast<std::byte*>(scratch.scales), Type::kFloat32, sizeof scratch.scales[0]};
    for (int step = 0; step < chunk.steps; step += chunk.group_steps) {
      const int steps = Min(chunk.group_steps, chunk.steps - step);
      for (int column = 0; column < place.strips * kStripWidth; column += kLanes) {
        const int panel = column / kPanelWidth, offset = (step * kPanelWidth + column % kPanelWidth) * 4;
        const Float scale =
            Quantise(stored.first + panel * stored.panel_bytes + offset, steps, scratch.decoded[panel] + offset);
        Store(scale, scratch.scales[panel][step / chunk.group_steps] + column % kPanelWidth);
      }
    }
    return chunk;
  }

  // Converts one vector of columns, and returns their scales.
  [[gnu::noinline]] static Float Quantise(const std::byte* from, int steps, std::byte* to) {
    using Words = Vector<int16_t, 2 * kLanes>;
    constexpr int kStepBytes = kPanelWidth * 4;
    const std::byte* end = from + steps * kStepBytes;
    Words largest = {};
    MOE_FUSE_UNROLL_BY_8
    for (const std::byte* lanes = from; lanes != end; lanes += kStepBytes) {
      largest = Max(largest, Load<Words>(lanes) & 0x7FFF);
    }
    const Int pairs = BitCast<Int>(largest);
    const Float magnitude = Max(BitCast<Float>(Max(pairs << 16, pairs >> 16 << 16)), Splat(kSmallestMagnitude));

    const Float factor = kInt16Limit / magnitude, rounder = Splat(kRounder);
    MOE_FUSE_UNROLL_BY_8
    for (; from != end; from += kStepBytes, to += kStepBytes) {
      const auto round = [&](int part) {  // only the low half is used, so kRounder's own bits can stay
        return BitCast<Bits>(Fma(Bfloat16Weights::Weights(from, part), factor, rounder));
      };
      Store(JoinWords(round(0), round(1)), to);
    }
    return magnitude * (1 / kInt16Limit);
  }
};
#endif

}  // namespace
}  // namespace moe_fuse
