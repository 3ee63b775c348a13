// Turns expert ids into the plan: a stable counting sort, spread over the vector cores.
//
// Each core owns a run of choices. It sorts them by expert, a chunk at a time, and finds where each expert starts by a
// binary search for all experts at once: that is the prefix sum of its histogram. The cores exchange these sums through
// the workspace, after which each knows the first free row of every expert and writes its part of the permutation.
#pragma once

#include "moe_fuse_sorter.h"

namespace moe_fuse {

class Planner {
 public:
  __aicore__ inline Planner(GM_ADDR ids, uint32_t experts, Range choices)
      : ids_(Global<int32_t>(ids)),
        experts_(experts),
        bounds_(experts + 1),
        choices_(choices),
        lanes_(SortPitch(Smaller(choices.end - choices.begin, kChunk) + 1)),
        sorter_(lanes_ > bounds_ ? lanes_ : bounds_),
        loaded_(NewBuffer<int32_t>(lanes_)),
        chunk_ids_(NewBuffer<int32_t>(lanes_)),
        sorted_ids_(NewBuffer<int32_t>(lanes_)),
        sources_(NewBuffer<int32_t>(lanes_)),
        rows_(NewBuffer<int32_t>(lanes_)),
        inverse_(NewBuffer<int32_t>(lanes_)),
        spread_(NewBuffer<int32_t>(lanes_ * kBlockLanes)),
        starts_(NewBuffer<int32_t>(bounds_)),
        offsets_(NewBuffer<int32_t>(bounds_)),
        earlier_(NewBuffer<int32_t>(bounds_)),
        free_rows_(NewBuffer<int32_t>(bounds_)),
        spare_(NewBuffer<int32_t>(bounds_)) {}

  __aicore__ inline void Run(GM_ADDR order, GM_ADDR inverse, GM_ADDR offsets, GM_ADDR workspace) {
    Count();
    if (GetBlockNum() > 1) {
      Exchange(Global<int32_t>(GetUserWorkspace(workspace)));
    }
    if (GetBlockIdx() == 0) {
      Await<HardEvent::V_MTE3>();
      Store(Global<int32_t>(offsets), offsets_, OneRow(bounds_));
    }
    Sub(free_rows_, offsets_, earlier_, bounds_);
    AddEnds(earlier_);
    for (uint32_t first = choices_.begin; first < choices_.end; first += kChunk) {
      if (choices_.end - choices_.begin > kChunk) {  // A single chunk is still sorted from counting.
        SortChunk(first);
      }
      Place(first, Global<int32_t>(order), Global<int32_t>(inverse));
    }
  }

 private:
  static constexpr uint32_t kChunk = 1023;  // The search needs one lane of padding.
  static constexpr uint32_t kCoresPerLoad = 12;

  __aicore__ inline uint32_t ChunkSize(uint32_t first) const { return Smaller(kChunk, choices_.end - first); }

  // offsets_[e] = how many of this core's choices go to experts below e.
  __aicore__ inline void Count() {
    Duplicate(offsets_, 0, bounds_);
    Duplicate(earlier_, 0, bounds_);
    PipeBarrier<PIPE_V>();
    for (uint32_t first = choices_.begin; first < choices_.end; first += kChunk) {
      SortChunk(first);
      Add(offsets_, offsets_, starts_, bounds_);
      PipeBarrier<PIPE_V>();
    }
  }

  // Replaces offsets_ by its sum over all cores, and earlier_ by the sum over those before this one.
  __aicore__ inline void Exchange(const GlobalTensor<int32_t>& table) {
    const uint32_t pitch = RoundUp(bounds_, kBlockLanes);
    const uint32_t own_core = GetBlockIdx();
    const uint32_t cores = GetBlockNum();
    TQue<TPosition::VECIN, 1> queue;
    InitQueue<int32_t>(queue, kCoresPerLoad * pitch);
    Await<HardEvent::V_MTE3>();
    Store(table[own_core * bounds_], offsets_, OneRow(bounds_));
    SyncAll();

    Duplicate(offsets_, 0, bounds_);
    PipeBarrier<PIPE_V>();
    for (uint32_t first = 0; first < cores; first += kCoresPerLoad) {
      const Extent extent = {Smaller(kCoresPerLoad, cores - first), bounds_, pitch};
      LocalTensor<int32_t> counts = queue.AllocTensor<int32_t>();
      Load(counts, table[first * bounds_], extent);
      queue.EnQue(counts);
      counts = queue.DeQue<int32_t>();
      for (uint32_t row = 0; row < extent.rows; ++row) {
        Add(offsets_, offsets_, counts[row * pitch], bounds_);
        if (first + row < own_core) {
          Add(earlier_, earlier_, counts[row * pitch], bounds_);
        }
        PipeBarrier<PIPE_V>();
      }
      queue.FreeTensor(counts);
    }
  }

  // Fills sorted_ids_, sources_ (the place in the chunk that each came from) and starts_.
  __aicore__ inline void SortChunk(uint32_t first) {
    const uint32_t size = ChunkSize(first);
    Await<HardEvent::V_MTE2>();
    Load(loaded_, ids_[first], OneRow(size));
    Duplicate(chunk_ids_, static_cast<int32_t>(experts_), lanes_);  // Padding sorts last.
    Await<HardEvent::MTE2_V>();
    Maxs(loaded_, loaded_, 0, size);
    PipeBarrier<PIPE_V>();
    Mins(chunk_ids_, loaded_, static_cast<int32_t>(experts_ - 1), size);
    PipeBarrier<PIPE_V>();
    sorter_.Ascending(sources_, chunk_ids_, sorter_.Positions(), OneRow(lanes_));
    sorter_.Look(sorted_ids_, chunk_ids_, sources_, lanes_);
    FindStarts();
  }

  // starts_[e] = how many of sorted_ids_ are below e.
  __aicore__ inline void FindStarts() {
    Duplicate(starts_, 0, bounds_);
    PipeBarrier<PIPE_V>();
    for (int32_t step = lanes_ / 2; step > 0; step /= 2) {
      sorter_.Look(spare_, sorted_ids_, starts_, bounds_, step - 1);
      // Advances by `step` where the probed id is below e. The vector unit cannot compare integers for order.
      Sub(spare_, sorter_.Positions(), spare_, bounds_);
      PipeBarrier<PIPE_V>();
      Maxs(spare_, spare_, 0, bounds_);
      PipeBarrier<PIPE_V>();
      Mins(spare_, spare_, 1, bounds_);
      PipeBarrier<PIPE_V>();
      Muls(spare_, spare_, step, bounds_);
      PipeBarrier<PIPE_V>();
      Add(starts_, starts_, spare_, bounds_);
      PipeBarrier<PIPE_V>();
    }
  }

  // free_rows_[e] += starts[e + 1]. With starts[e] subtracted before, that skips the rows which `starts` counts.
  __aicore__ inline void AddEnds(const LocalTensor<int32_t>& starts) {
    sorter_.Look(spare_, starts, sorter_.Positions(), experts_, 1);
    Add(free_rows_, free_rows_, spare_, experts_);
    PipeBarrier<PIPE_V>();
  }

  // Gives the sorted chunk its rows, and writes its part of both permutations.
  __aicore__ inline void Place(uint32_t first, const GlobalTensor<int32_t>& order,
                               const GlobalTensor<int32_t>& inverse) {
    const uint32_t size = ChunkSize(first);
    Sub(free_rows_, free_rows_, starts_, experts_);
    PipeBarrier<PIPE_V>();
    sorter_.Look(rows_, free_rows_, sorted_ids_, size);
    Add(rows_, rows_, sorter_.Positions(), size);
    AddEnds(starts_);

    Await<HardEvent::MTE3_V>();
    sorter_.Ascending(inverse_, sources_, rows_, OneRow(lanes_));
    Adds(sources_, sources_, static_cast<int32_t>(first), size);
    PipeBarrier<PIPE_V>();
    // A copy starts on a block and an expert's run starts anywhere, so each choice gets a block of its own.
    Brcb(spread_, sources_, static_cast<uint8_t>(DivideUp(size, kBlockLanes)), BrcbRepeatParams(1, kBlockLanes));
    Await<HardEvent::V_MTE3>();
    Store(inverse[first], inverse_, OneRow(size));

    Await<HardEvent::V_S>();
    for (uint32_t begin = 0, end = 0; begin < size; begin = end) {  // Once for each expert in the chunk.
      end = starts_.GetValue(sorted_ids_.GetValue(begin) + 1);
      Store(order[rows_.GetValue(begin)], spread_[begin * kBlockLanes], Extent{end - begin, 1, kBlockLanes});
    }
    Await<HardEvent::S_V>();
  }

  GlobalTensor<int32_t> ids_;
  uint32_t experts_;
  uint32_t bounds_;
  Range choices_;
  uint32_t lanes_;
  Sorter sorter_;
  // One lane for each choice of a chunk.
  LocalTensor<int32_t> loaded_, chunk_ids_, sorted_ids_, sources_, rows_, inverse_, spread_;
  // One lane for each expert, and one more.
  LocalTensor<int32_t> starts_, offsets_, earlier_, free_rows_, spare_;
};

}  // namespace moe_fuse
