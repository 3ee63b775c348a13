// What all the kernels share: arithmetic on sizes, buffers, row copies and casts.
//
// A function in this folder that issues vector instructions ends with a barrier, so its results can be used at once.
#pragma once

#include "kernel_operator.h"

namespace moe_fuse {

using namespace AscendC;

constexpr uint32_t kBlockBytes = 32;    // The unit of addresses in the unified buffer (UB).
constexpr uint32_t kRepeatBytes = 256;  // What a vector instruction covers in one repeat.
constexpr uint32_t kBlockLanes = kBlockBytes / sizeof(float);
constexpr uint32_t kRepeatLanes = kRepeatBytes / sizeof(float);
constexpr uint8_t kDoubleBuffer = 2;

constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kMinusInfinityBits = 0xFF800000;

__aicore__ inline uint32_t DivideUp(uint32_t value, uint32_t unit) { return (value + unit - 1) / unit; }
__aicore__ inline uint32_t RoundUp(uint32_t value, uint32_t unit) { return DivideUp(value, unit) * unit; }
__aicore__ inline uint32_t Smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

// A kernel cannot report an error, so an index read from a tensor is forced into its range.
__aicore__ inline uint32_t Confine(int64_t value, uint32_t lowest, uint32_t highest) {
  return static_cast<uint32_t>(value < lowest ? lowest : (value > highest ? highest : value));
}

__aicore__ inline float FloatFromBits(uint32_t bits) {
  union {
    uint32_t bits;
    float value;
  } word = {bits};
  return word.value;
}

struct Range {
  uint32_t begin;
  uint32_t end;
};

// This core's part of `total` items.
__aicore__ inline Range OwnShare(uint32_t total) {
  const uint64_t core = GetBlockIdx();
  const uint64_t cores = GetBlockNum();
  return {static_cast<uint32_t>(total * core / cores), static_cast<uint32_t>(total * (core + 1) / cores)};
}

// Makes the event's second pipe wait for all that its first has been given.
template <HardEvent event>
__aicore__ inline void Await() {
  const event_t id = static_cast<event_t>(GetTPipePtr()->FetchEventID(event));
  SetFlag<event>(id);
  WaitFlag<event>(id);
}

template <typename T>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

// Buffers are whole repeats: comparisons work on nothing less, and sorts need that alignment.
template <typename T>
__aicore__ inline LocalTensor<T> NewBuffer(uint32_t count) {
  TBuf<TPosition::VECCALC> buffer;
  GetTPipePtr()->InitBuffer(buffer, RoundUp(count * sizeof(T), kRepeatBytes));
  return buffer.Get<T>();
}

template <typename T, typename Queue>
__aicore__ inline void InitQueue(Queue& queue, uint32_t count) {
  GetTPipePtr()->InitBuffer(queue, kDoubleBuffer, RoundUp(count * sizeof(T), kRepeatBytes));
}

// A matrix in UB. Rows are `pitch` elements apart, which is a whole number of blocks; the lanes between hold anything.
struct Extent {
  uint32_t rows;
  uint32_t columns;
  uint32_t pitch;

  __aicore__ inline uint32_t Lanes() const { return rows * pitch; }
};

__aicore__ inline Extent OneRow(uint32_t columns) { return {1, columns, columns}; }

template <typename T>
__aicore__ inline DataCopyExtParams RowCopy(const Extent& extent, uint32_t source_gap, uint32_t target_gap) {
  const uint32_t row_bytes = extent.columns * sizeof(T);
  return DataCopyExtParams(static_cast<uint16_t>(extent.rows), row_bytes, source_gap, target_gap, 0);
}

template <typename T>
__aicore__ inline uint32_t BlocksBetweenRows(const Extent& extent) {
  return (extent.pitch - extent.columns) * sizeof(T) / kBlockBytes;
}

// In global memory, rows have any alignment and `skipped` elements lie between them.
template <typename T>
__aicore__ inline void Load(const LocalTensor<T>& to, const GlobalTensor<T>& from, const Extent& extent,
                            uint32_t skipped = 0) {
  DataCopyPad(to, from, RowCopy<T>(extent, skipped * sizeof(T), BlocksBetweenRows<T>(extent)),
              DataCopyPadExtParams<T>());
}

template <typename T>
__aicore__ inline void Store(const GlobalTensor<T>& to, const LocalTensor<T>& from, const Extent& extent,
                             uint32_t skipped = 0) {
  DataCopyPad(to, from, RowCopy<T>(extent, BlocksBetweenRows<T>(extent), skipped * sizeof(T)));
}

// To or from float32. `count` is a whole number of blocks.
template <typename To, typename From>
__aicore__ inline void Convert(const LocalTensor<To>& to, const LocalTensor<From>& from, uint32_t count) {
  if constexpr (IsSameType<To, From>::value) {
    DataCopy(to, from, count);
  } else {
    Cast(to, from, sizeof(To) < sizeof(From) ? RoundMode::CAST_RINT : RoundMode::CAST_NONE, count);
  }
  PipeBarrier<PIPE_V>();
}

// to = 1 + exp(-slope * from): what a sigmoid divides by.
__aicore__ inline void SigmoidDivisor(const LocalTensor<float>& to, const LocalTensor<float>& from, float slope,
                                      uint32_t count) {
  Muls(to, from, -slope, count);
  PipeBarrier<PIPE_V>();
  Exp(to, to, count);
  PipeBarrier<PIPE_V>();
  Adds(to, to, 1.0f, count);
  PipeBarrier<PIPE_V>();
}

__aicore__ inline void ApplySigmoid(const LocalTensor<float>& values, const LocalTensor<float>& spare, uint32_t count) {
  SigmoidDivisor(spare, values, 1.0f, count);
  Duplicate(values, 1.0f, count);
  PipeBarrier<PIPE_V>();
  Div(values, values, spare, count);
  PipeBarrier<PIPE_V>();
}

}  // namespace moe_fuse
