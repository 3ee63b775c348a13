// Ascend C's copies between global memory and UB, and within UB.
#pragma once

#include "api/tensors.h"

namespace AscendC {

// Rows, their length and the gaps after them, all in blocks.
struct DataCopyParams {
  DataCopyParams(uint16_t count, uint16_t length, uint16_t source_gap, uint16_t target_gap)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(target_gap) {}

  uint16_t blockCount, blockLen, srcStride, dstStride;
};

// The same in bytes, but for the gap in UB.
struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t source_gap, uint32_t target_gap, uint32_t /*reserved*/)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(target_gap) {}

  uint16_t blockCount;
  uint32_t blockLen, srcStride, dstStride;
};

// Only the default, which leaves the rest of a row's last block undefined.
template <typename T>
struct DataCopyPadExtParams {};

}  // namespace AscendC

namespace emulator {

inline void RequireCopyRows(size_t rows) { Require(rows >= 1 && rows <= 4095, "a copy has not 1 to 4095 rows"); }

// A padded copy, in elements.
template <typename T>
struct CopyRows {
  CopyRows(const AscendC::DataCopyExtParams& params, size_t global_gap_bytes, size_t local_gap_blocks)
      : length(params.blockLen / sizeof(T)),
        padded_length((params.blockLen + kBlockBytes - 1) / kBlockBytes * kBlockBytes / sizeof(T)),
        global_pitch(length + global_gap_bytes / sizeof(T)),
        local_pitch(padded_length + local_gap_blocks * kBlockBytes / sizeof(T)) {
    RequireCopyRows(params.blockCount);
    Require(params.blockLen > 0 && params.blockLen < (1 << 21), "a copy's rows are empty or too long");
    Require(params.blockLen % sizeof(T) == 0 && global_gap_bytes % sizeof(T) == 0, "a copy splits an element");
  }

  size_t length, padded_length, global_pitch, local_pitch;
};

}  // namespace emulator

namespace AscendC {

template <typename T>
void DataCopyPad(const LocalTensor<T>& to, const GlobalTensor<T>& from, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>&) {
  emulator::Issue("DataCopyPad to UB", PIPE_MTE2, to);
  const emulator::CopyRows<T> rows(params, params.srcStride, params.dstStride);
  for (size_t row = 0; row < params.blockCount; ++row) {
    const T* source = from[row * rows.global_pitch].Read(rows.length);
    for (size_t i = 0; i < rows.padded_length; ++i) {
      to.Write(row * rows.local_pitch + i, {i < rows.length ? source[i] : T(), i < rows.length});
    }
  }
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& to, const LocalTensor<T>& from, const DataCopyExtParams& params) {
  emulator::Issue("DataCopyPad from UB", PIPE_MTE3, from);
  const emulator::CopyRows<T> rows(params, params.dstStride, params.srcStride);
  for (size_t row = 0; row < params.blockCount; ++row) {
    T* target = to[row * rows.global_pitch].Write(rows.length);
    for (size_t i = 0; i < rows.length; ++i) {
      target[i] = from.Read(row * rows.local_pitch + i).Defined();
    }
  }
}

template <typename T>
void DataCopy(const LocalTensor<T>& to, const LocalTensor<T>& from, const DataCopyParams& params) {
  emulator::Issue("DataCopy", PIPE_V, to, from);
  emulator::RequireCopyRows(params.blockCount);
  constexpr size_t kBlock = emulator::kBlockBytes / sizeof(T);
  const size_t length = params.blockLen * kBlock;
  const size_t to_pitch = length + params.dstStride * kBlock;
  const size_t from_pitch = length + params.srcStride * kBlock;
  const size_t last = params.blockCount - 1;
  emulator::RequireApart(to, last * to_pitch + length, from, last * from_pitch + length);
  for (size_t row = 0; row <= last; ++row) {
    for (size_t i = 0; i < length; ++i) {
      to.Write(row * to_pitch + i, from.Read(row * from_pitch + i));
    }
  }
}

template <typename T>
void DataCopy(const LocalTensor<T>& to, const LocalTensor<T>& from, uint32_t count) {
  emulator::ThisCore().call = "DataCopy";
  emulator::Require(count * sizeof(T) % emulator::kBlockBytes == 0, "the chip would round this count down to a block");
  DataCopy(to, from, DataCopyParams(1, count * sizeof(T) / emulator::kBlockBytes, 0, 0));
}

}  // namespace AscendC
