// Gathers a block's rows of x, in the form that its dot product takes.
#pragma once

#include "core/level.h"
#include "simd/floats.h"

namespace moe_fuse {
namespace {

// Products are summed over this many inputs at a time. That bounds the scratch for decoded weights, and rounding
// error stops growing with K as it does in one long sum.
constexpr int kChunk = 512;

// A group is a run of inputs over which both operands keep their scale.
constexpr int kMinGroup = 16;
constexpr int kMaxGroups = kChunk / kMinGroup;

enum class Encoding { kFloat32, kBfloat16, kInt16, kInt8 };

// 128 products of two such values just fit an int32.
constexpr float kInt16Limit = 4095;
// Keeps the reciprocal of a scale finite.
constexpr float kSmallestMagnitude = 1e-30f;

// A chunk of one row. Its fixed size lets a tile reach all its rows from one register.
struct alignas(64) RowChunk {
  std::byte values[kChunk * sizeof(float)];
  struct {
    float scale;  // value = integer * scale
    float sum;    // of those values, for the weights' zero points
  } groups[kMaxGroups];
  std::byte skew[64];  // an odd number of cache lines in all, so that rows fall in different sets
};

// Turns the floats of one group into integers, in place.
template <class Integer>
MOE_FUSE_INLINE void QuantiseGroup(RowChunk& row, int group, int size, float limit) {
  const std::byte* floats = row.values + group * size * sizeof(float);
  std::byte* integers = row.values + group * size * sizeof(Integer);
  Int largest = MagnitudeBits(Splat(kSmallestMagnitude));
  for (int i = 0; i < size; i += kLanes) largest = Max(largest, MagnitudeBits(Load<Float>(floats + i * sizeof(float))));
  const float magnitude = BitCast<float>(Reduce<int32_t>(largest, [](auto a, auto b) { return Max(a, b); }));

  const Float factor = Splat(limit / magnitude);
  Bits sum = {};
  for (int i = 0; i < size; i += kLanes) {
    const Bits rounded = RoundProduct(Load<Float>(floats + i * sizeof(float)), factor);
    Store(Convert<Vector<Integer>>(Convert<Vector<uint16_t>>(rounded)), integers + i * sizeof(Integer));
    sum += rounded;
  }
  const auto total = static_cast<int32_t>(Reduce<uint32_t>(sum, [](auto a, auto b) { return a + b; }));
  const float scale = magnitude * (1 / limit);
  row.groups[group] = {scale, scale * static_cast<float>(total)};
}

// Pads `count` values with zeros to whole groups.
template <Encoding kEncoding>
MOE_FUSE_INLINE void EncodeChunk(Type type, const std::byte* from, int count, float factor, int group_size,
                                 RowChunk& row) {
  constexpr Type kStored = kEncoding == Encoding::kBfloat16 ? Type::kBfloat16 : Type::kFloat32;
  const int groups = (count + group_size - 1) / group_size;
  int i = 0;
  for (; i < count; i += kLanes) {
    const Float x = LoadFloats(type, from + i * SizeOf(type), count - i) * factor;
    StoreFloats(kStored, x, row.values + i * SizeOf(kStored));
  }
  for (; i < groups * group_size; i += kLanes) StoreFloats(kStored, Float{}, row.values + i * SizeOf(kStored));
  for (int group = 0; group < groups; ++group) {
    if constexpr (kEncoding == Encoding::kInt16) QuantiseGroup<uint16_t>(row, group, group_size, kInt16Limit);
    if constexpr (kEncoding == Encoding::kInt8) QuantiseGroup<uint8_t>(row, group, group_size, 127);
  }
}

// Fills chunks[chunk * block.rows + row].
template <Encoding kEncoding>
void GatherRows(const MatmulJob& job, const RowBlock& block, int group_size, RowChunk* chunks) {
  const int64_t depth = job.op.in_features, size = SizeOf(job.type);
  for (int row = 0; row < block.rows; ++row) {
    const int64_t sorted = block.first_row + row;
    const std::byte* x = job.x + (job.order ? job.order[sorted] / job.op.k : sorted) * depth * size;
    const float factor = job.mix ? job.mix[job.order[sorted]] : 1;
    for (int64_t first = 0; first < depth; first += kChunk) {
      const int count = static_cast<int>(Min<int64_t>(kChunk, depth - first));
      RowChunk& chunk = chunks[first / kChunk * block.rows + row];
      EncodeChunk<kEncoding>(job.type, x + first * size, count, factor, group_size, chunk);
    }
  }
}

}  // namespace
}  // namespace moe_fuse
