// Gathers a block's rows of x, in the form that its dot product takes.
#pragma once

#include "core/level.h"
#include "simd/floats.h"

namespace moe_fuse {
namespace {

enum class Encoding { kFloat32, kBfloat16, kInt16, kInt8 };

// Products are summed over this many inputs at a time. That keeps a tile's operands in the first-level cache, and
// rounding error stops growing with K as it does in one long sum.
constexpr int kChunk = 256;

// A group is a run of inputs over which both operands keep their scale.
constexpr int kMinGroup = 16;
constexpr int kMaxGroups = kChunk / kMinGroup;

// 128 products of two such values just fit an int32.
constexpr float kInt16Limit = 4095;
// Keeps the reciprocal of a scale finite.
constexpr float kSmallestMagnitude = 1e-30f;

struct RowGroup {
  float scale;    // value = integer * scale
  float sum;      // of those values
  int32_t start;  // takes the weights' implied zero point out of a sum of integer products
};

// A chunk of one row. Its fixed size lets a tile reach all its rows from one register.
struct alignas(64) RowChunk {
  std::byte values[kChunk * sizeof(float)];
  RowGroup groups[kMaxGroups];
  std::byte skew[64];  // an odd number of cache lines in all, so that rows fall in different sets
};

// Turns `size` floats, each times `factor`, into integers.
template <class Dot>
MOE_FUSE_INLINE RowGroup QuantiseGroup(const std::byte* floats, int size, float factor, std::byte* integers) {
  constexpr bool kBytes = Dot::kEncoding == Encoding::kInt8;
  constexpr float kLimit = kBytes ? 127 : kInt16Limit;
  Int largest = MagnitudeBits(Splat(kSmallestMagnitude));
  MOE_FUSE_UNROLL
  for (int i = 0; i < size; i += kLanes) largest = Max(largest, MagnitudeBits(Load<Float>(floats + i * sizeof(float))));
  const float magnitude = BitCast<float>(Reduce<int32_t>(largest, [](auto a, auto b) { return Max(a, b); }));

  const Float inverse = Splat(kLimit / magnitude);
  Bits sum = {};
  MOE_FUSE_UNROLL
  for (int i = 0; i < size; i += kLanes) {
    const Bits rounded = RoundProduct(Load<Float>(floats + i * sizeof(float)), inverse);
    if (kBytes) {
      StoreBytes(rounded, integers + i);
    } else {
      Store(Convert<Vector<uint16_t>>(rounded), integers + 2 * i);
    }
    sum += rounded;
  }
  const float scale = magnitude * (1 / kLimit) * factor;
  if (Dot::kZeroPoint == 0) return {scale, 0, 0};
  const uint32_t total = Reduce<uint32_t>(sum, [](auto a, auto b) { return a + b; });
  return {scale, scale * static_cast<float>(static_cast<int32_t>(total)),
          static_cast<int32_t>(-total * Dot::kZeroPointInProducts & Dot::kStartBits)};
}

// Writes `count` values times `factor` as `stored`, and pads them with zeros to `padded`.
MOE_FUSE_INLINE void CopyFloats(Type type, const std::byte* from, int count, float factor, Type stored, int padded,
                                std::byte* to) {
  int i = 0;
  for (; i < count; i += kLanes) {
    StoreFloats(stored, LoadFloats(type, from + i * SizeOf(type), count - i) * factor, to + i * SizeOf(stored));
  }
  for (; i < padded; i += kLanes) StoreFloats(stored, Float{}, to + i * SizeOf(stored));
}

MOE_FUSE_INLINE float Sum(const std::byte* floats, int count) {
  Float sum = {};
  for (int i = 0; i < count; i += kLanes) sum += Load<Float>(floats + i * sizeof(float));
  return Reduce<float>(sum, [](auto a, auto b) { return a + b; });
}

// The size of a group is a constant here, so that its loops unroll and neighbouring groups overlap.
template <class Dot, int kGroup = Dot::kMaxGroup>
MOE_FUSE_INLINE void QuantiseChunk(const std::byte* floats, int groups, int group_size, float factor, RowChunk& row) {
  if constexpr (kGroup > kMinGroup) {
    if (group_size < kGroup) return QuantiseChunk<Dot, kGroup / 2>(floats, groups, group_size, factor, row);
  }
  constexpr int kGroupBytes = kGroup * (Dot::kEncoding == Encoding::kInt8 ? 1 : 2);
  for (int g = 0; g < groups; ++g) {
    row.groups[g] =
        QuantiseGroup<Dot>(floats + g * kGroup * sizeof(float), kGroup, factor, row.values + g * kGroupBytes);
  }
}

// Pads `count` values with zeros to whole groups.
template <class Dot>
MOE_FUSE_INLINE void EncodeChunk(Type type, const std::byte* from, int count, float factor, int group_size,
                                 RowChunk& row) {
  const int groups = (count + group_size - 1) / group_size, padded = groups * group_size;
  if constexpr (Dot::kEncoding == Encoding::kFloat32 || Dot::kEncoding == Encoding::kBfloat16) {
    constexpr Type kStored = Dot::kEncoding == Encoding::kFloat32 ? Type::kFloat32 : Type::kBfloat16;
    CopyFloats(type, from, count, factor, kStored, padded, row.values);
    for (int g = 0; Dot::kZeroPoint && g < groups; ++g) {
      row.groups[g].sum = Sum(row.values + g * group_size * sizeof(float), group_size);
    }
  } else {
    alignas(64) std::byte floats[kChunk * sizeof(float)];
    const bool in_place = type == Type::kFloat32 && count == padded;
    if (!in_place) CopyFloats(type, from, count, 1, Type::kFloat32, padded, floats);
    QuantiseChunk<Dot>(in_place ? from : floats, groups, group_size, factor, row);
  }
}

// Fills chunks[chunk * block.rows + row].
template <class Dot>
void GatherRows(const MatmulJob& job, const RowBlock& block, int group_size, RowChunk* chunks) {
  const int64_t depth = job.op.in_features, size = SizeOf(job.type);
  const auto source = [&](int row) {
    const int64_t sorted = block.first_row + Min(row, block.rows - 1);
    return job.x + (job.order ? job.order[sorted] / job.op.k : sorted) * depth * size;
  };
  for (int row = 0; row < block.rows; ++row) {
    const std::byte *x = source(row), *later = source(row + 2);
    for (int line = 0; line < 4; ++line) Prefetch(later + 64 * line);  // the hardware takes it from there
    const float factor = job.mix ? job.mix[job.order[block.first_row + row]] : 1;
    for (int64_t first = 0; first < depth; first += kChunk) {
      const int count = static_cast<int>(Min<int64_t>(kChunk, depth - first));
      EncodeChunk<Dot>(job.type, x + first * size, count, factor, group_size,
                       chunks[first / kChunk * block.rows + row]);
    }
  }
}

}  // namespace
}  // namespace moe_fuse
