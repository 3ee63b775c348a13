// The keys from which a router picks: their padding, and the limit to the best groups of experts.
#pragma once

#include "moe_fuse_rows.h"
#include "moe_fuse_sorter.h"

namespace moe_fuse {

// bits = values < bound
__aicore__ inline void MarkBelow(const LocalTensor<uint8_t>& bits, const LocalTensor<int32_t>& values, int32_t bound,
                                 const LocalTensor<float>& spare, uint32_t count) {
  Convert(spare, values, count);
  CompareScalar(bits, spare, static_cast<float>(bound), CMPMODE::LT, RoundUp(count, kRepeatLanes));
  PipeBarrier<PIPE_V>();
}

__aicore__ inline void ReplaceUnmarked(const LocalTensor<float>& values, const LocalTensor<uint8_t>& bits,
                                       uint32_t replacement_bits, uint32_t count) {
  Select(values, bits, values, FloatFromBits(replacement_bits), SELMODE::VSEL_TENSOR_SCALAR_MODE, count);
  PipeBarrier<PIPE_V>();
}

__aicore__ inline LocalTensor<uint8_t> NewBits(uint32_t count) { return NewBuffer<uint8_t>(DivideUp(count, 8)); }

// The layout of a tile of keys: a row for each token, padded for sorting.
class Candidates {
 public:
  __aicore__ inline void Init(uint32_t rows, uint32_t count, const Sorter& sorter, const LocalTensor<float>& spare) {
    largest_ = {rows, count, SortPitch(count)};
    columns_ = NewBuffer<int32_t>(largest_.Lanes());
    real_ = NewBits(largest_.Lanes());
    numbers_ = NewBits(largest_.Lanes());
    Convert(columns_, sorter.Positions(), largest_.pitch);
    RepeatFirstRow(columns_, largest_, 0);
    MarkBelow(real_, columns_, count, spare, largest_.Lanes());
  }

  __aicore__ inline Extent Rows(uint32_t rows) const { return {rows, largest_.columns, largest_.pitch}; }

  // Each lane's place in its row.
  __aicore__ inline const LocalTensor<int32_t>& Columns() const { return columns_; }

  // Sets the padding to -inf, and NaN too, which would sort first. Ties keep their order, so padding is never picked.
  __aicore__ inline void Clean(const LocalTensor<float>& keys, uint32_t rows) const {
    const uint32_t lanes = Rows(rows).Lanes();
    if (largest_.columns < largest_.pitch) {
      ReplaceUnmarked(keys, real_, kMinusInfinityBits, lanes);
    }
    Compare(numbers_, keys, keys, CMPMODE::EQ, RoundUp(lanes, kRepeatLanes));
    PipeBarrier<PIPE_V>();
    ReplaceUnmarked(keys, numbers_, kMinusInfinityBits, lanes);
  }

 private:
  Extent largest_;
  LocalTensor<int32_t> columns_;
  LocalTensor<uint8_t> real_;
  LocalTensor<uint8_t> numbers_;
};

// Replaces the keys of all but each token's best groups.
class GroupLimit {
 public:
  __aicore__ inline GroupLimit(const MoeFuseRouterTiling& tiling, Sorter& sorter, const LocalTensor<float>& spare)
      : tiling_(tiling), sorter_(sorter), spare_(spare), group_size_(tiling.experts / tiling.groups) {}

  __aicore__ inline void Init(const Extent& experts) {
    groups_.Init(experts.rows, tiling_.groups, sorter_, spare_);
    const Extent groups = groups_.Rows(experts.rows);
    best_ = NewBuffer<float>(groups.Lanes());
    second_ = NewBuffer<float>(groups.Lanes());
    member_ = NewBuffer<float>(groups.Lanes());
    ranks_ = NewBuffer<int32_t>(groups.Lanes());
    first_members_ = NewBuffer<int32_t>(groups.Lanes());
    group_of_ = NewBuffer<int32_t>(experts.Lanes());
    expert_ranks_ = NewBuffer<int32_t>(experts.Lanes());
    kept_ = NewBits(experts.Lanes());

    // Padding points at the last group.
    const int32_t last_group = tiling_.groups - 1;
    Mins(first_members_, sorter_.Positions(), last_group, groups.pitch);
    PipeBarrier<PIPE_V>();
    Muls(first_members_, first_members_, group_size_, groups.pitch);
    // The vector unit cannot divide integers. Half a step keeps the quotient clear of rounding.
    Convert(spare_, sorter_.Positions(), experts.pitch);
    Adds(spare_, spare_, 0.5f, experts.pitch);
    PipeBarrier<PIPE_V>();
    Muls(spare_, spare_, 1.0f / static_cast<float>(group_size_), experts.pitch);
    PipeBarrier<PIPE_V>();
    Cast(group_of_, spare_, RoundMode::CAST_FLOOR, experts.pitch);
    PipeBarrier<PIPE_V>();
    Mins(group_of_, group_of_, last_group, experts.pitch);
    PipeBarrier<PIPE_V>();
    RepeatFirstRow<int32_t>(first_members_, groups, experts.pitch);
    RepeatFirstRow<int32_t>(group_of_, experts, groups.pitch);
  }

  __aicore__ inline void Apply(const LocalTensor<float>& keys, const Extent& experts) {
    const Extent groups = groups_.Rows(experts.rows);
    ScoreGroups(keys, groups.Lanes());
    groups_.Clean(best_, groups.rows);
    sorter_.Descending(ranks_, groups.pitch, best_, groups_.Columns(), groups);
    sorter_.Ascending(ranks_, ranks_, groups_.Columns(), groups);
    sorter_.Look(expert_ranks_, ranks_, group_of_, experts.Lanes());
    MarkBelow(kept_, expert_ranks_, tiling_.kept_groups, spare_, experts.Lanes());
    ReplaceUnmarked(keys, kept_, tiling_.masks_with_zero ? 0 : kMinusInfinityBits, experts.Lanes());
  }

 private:
  // Groups have any size and alignment, so the n-th members of all groups are gathered and compared side by side.
  __aicore__ inline void ScoreGroups(const LocalTensor<float>& keys, uint32_t lanes) {
    const bool sums_two = tiling_.group_top == 2 && group_size_ > 1;
    Duplicate(second_, FloatFromBits(kMinusInfinityBits), lanes);
    sorter_.Look(best_, keys, first_members_, lanes);
    for (int32_t member = 1; member < group_size_; ++member) {
      sorter_.Look(member_, keys, first_members_, lanes, member);
      if (sums_two) {
        Min(spare_, best_, member_, lanes);
        PipeBarrier<PIPE_V>();
        Max(second_, second_, spare_, lanes);
      }
      Max(best_, best_, member_, lanes);
    }
    PipeBarrier<PIPE_V>();
    if (sums_two) {
      Add(best_, best_, second_, lanes);
      PipeBarrier<PIPE_V>();
    }
  }

  const MoeFuseRouterTiling& tiling_;
  Sorter& sorter_;
  LocalTensor<float> spare_;
  int32_t group_size_;
  Candidates groups_;
  // One lane for each token and group.
  LocalTensor<float> best_, second_, member_;
  LocalTensor<int32_t> ranks_, first_members_;
  // One lane for each token and expert.
  LocalTensor<int32_t> group_of_, expert_ranks_;
  LocalTensor<uint8_t> kept_;
};

}  // namespace moe_fuse
