// Sorts and permutes the rows of a matrix in UB. Atlas A2 has no scatter, so an inverse is a second sort.
#pragma once

#include "moe_fuse_common.h"

namespace moe_fuse {

constexpr uint32_t kSortRun = 32;  // What one repeat of Sort32 orders.

// The pitch that rows of this length need for sorting.
__aicore__ inline uint32_t SortPitch(uint32_t columns) {
  uint32_t pitch = kSortRun;
  while (pitch < columns) {
    pitch *= 2;
  }
  return pitch;
}

class Sorter {
 public:
  __aicore__ inline explicit Sorter(uint32_t lanes)
      : positions_(NewBuffer<int32_t>(lanes)),
        pairs_{NewBuffer<float>(lanes * kPairLanes), NewBuffer<float>(lanes * kPairLanes)},
        keys_(NewBuffer<float>(lanes)) {
    ArithProgression<int32_t>(positions_, 0, 1, lanes);
    PipeBarrier<PIPE_V>();
  }

  // 0, 1, 2...
  __aicore__ inline const LocalTensor<int32_t>& Positions() const { return positions_; }

  // Orders each row of `keys`, largest first and ties as they stood, and writes the payloads of its first `kept` lanes
  // to a row of `to`. The rows are `extent.pitch` keys, a SortPitch, and `kept` is a whole number of blocks.
  __aicore__ inline void Descending(const LocalTensor<int32_t>& to, uint32_t kept, const LocalTensor<float>& keys,
                                    const LocalTensor<int32_t>& payloads, const Extent& extent) {
    Sort32(pairs_[current_], keys, payloads.ReinterpretCast<uint32_t>(), extent.Lanes() / kSortRun);
    PipeBarrier<PIPE_V>();
    for (uint32_t run = kSortRun; run < extent.pitch; run *= 4) {
      Merge(run, extent);
    }
    if (kept < extent.pitch) {
      KeepFirst(kept, extent);
    }
    Extract(keys_, to.ReinterpretCast<uint32_t>(), pairs_[current_], DivideUp(extent.rows * kept, kSortRun));
    PipeBarrier<PIPE_V>();
  }

  // The same for whole rows of integers below 2^24, smallest first. With a permutation as keys, it scatters.
  __aicore__ inline void Ascending(const LocalTensor<int32_t>& to, const LocalTensor<int32_t>& keys,
                                   const LocalTensor<int32_t>& payloads, const Extent& extent) {
    Convert(keys_, keys, extent.Lanes());
    Muls(keys_, keys_, -1.0f, extent.Lanes());
    PipeBarrier<PIPE_V>();
    Descending(to, extent.pitch, keys_, payloads, extent);
  }

  // to[i] = table[indices[i] + shift]
  template <typename T>
  __aicore__ inline void Look(const LocalTensor<T>& to, const LocalTensor<T>& table,
                              const LocalTensor<int32_t>& indices, uint32_t count, uint32_t shift = 0) {
    const LocalTensor<int32_t> bytes = keys_.ReinterpretCast<int32_t>();
    Muls(bytes, indices, static_cast<int32_t>(sizeof(T)), count);
    PipeBarrier<PIPE_V>();
    Gather(to, table, bytes.ReinterpretCast<uint32_t>(), shift * sizeof(T), count);
    PipeBarrier<PIPE_V>();
  }

 private:
  static constexpr uint32_t kPairLanes = 2;  // A key and its payload.

  // Only merges of four runs can repeat, and so cover all rows in one instruction.
  __aicore__ inline void Merge(uint32_t run, const Extent& extent) {
    const LocalTensor<float>& from = pairs_[current_];
    const LocalTensor<float>& to = pairs_[current_ ^ 1];
    const uint32_t step = run * kPairLanes;
    const uint16_t length = static_cast<uint16_t>(run);
    const uint16_t lengths[] = {length, length, length, length};
    if (4 * run <= extent.pitch) {
      MrgSort(to, MrgSortSrcList<float>(from, from[step], from[2 * step], from[3 * step]),
              MrgSort4Info(lengths, false, 0b1111, static_cast<uint16_t>(extent.Lanes() / (4 * run))));
    } else {
      for (uint32_t at = 0; at < extent.Lanes() * kPairLanes; at += 2 * step) {
        MrgSort(to[at], MrgSortSrcList<float>(from[at], from[at + step], from, from),
                MrgSort4Info(lengths, false, 0b0011, 1));
      }
    }
    PipeBarrier<PIPE_V>();
    current_ ^= 1;
  }

  __aicore__ inline void KeepFirst(uint32_t kept, const Extent& extent) {
    const uint16_t kept_blocks = static_cast<uint16_t>(kept * kPairLanes / kBlockLanes);
    const uint16_t dropped_blocks = static_cast<uint16_t>((extent.pitch - kept) * kPairLanes / kBlockLanes);
    DataCopy(pairs_[current_ ^ 1], pairs_[current_],
             DataCopyParams(static_cast<uint16_t>(extent.rows), kept_blocks, dropped_blocks, 0));
    PipeBarrier<PIPE_V>();
    current_ ^= 1;
  }

  LocalTensor<int32_t> positions_;
  LocalTensor<float> pairs_[2];
  LocalTensor<float> keys_;
  uint32_t current_ = 0;
};

}  // namespace moe_fuse
