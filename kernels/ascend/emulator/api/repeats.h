// Ascend C's calls that take a mask, a repeat count and strides. Strides count blocks.
#pragma once

#include "api/arithmetic.h"

namespace AscendC {

struct BinaryRepeatParams {
  BinaryRepeatParams(uint8_t to_block, uint8_t a_block, uint8_t b_block, uint8_t to_repeat, uint8_t a_repeat,
                     uint8_t b_repeat)
      : dstBlkStride(to_block),
        src0BlkStride(a_block),
        src1BlkStride(b_block),
        dstRepStride(to_repeat),
        src0RepStride(a_repeat),
        src1RepStride(b_repeat) {}

  uint8_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;
};

struct BrcbRepeatParams {
  BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}

  uint16_t dstBlkStride, dstRepStride;
};

enum class ReduceOrder { ORDER_ONLY_VALUE };

}  // namespace AscendC

namespace emulator {

template <typename T>
size_t Strided(size_t repeat, size_t lane, size_t block_stride, size_t repeat_stride) {
  constexpr size_t kBlock = kBlockBytes / sizeof(T);
  return (repeat * repeat_stride + lane / kBlock * block_stride) * kBlock + lane % kBlock;
}

template <typename T>
void RequireMaskAndRepeats(size_t mask, size_t repeats) {
  Require(mask >= 1 && mask <= kRepeatBytes / sizeof(T), "a mask is empty or longer than a repeat");
  RequireRepeats(repeats);
}

template <typename T, typename Function>
void MapRepeats(const char* name, bool supported, Function function, const LocalTensor<T>& to, const LocalTensor<T>& a,
                const LocalTensor<T>& b, size_t mask, size_t repeats, const AscendC::BinaryRepeatParams& strides) {
  Issue(name, PIPE_V, to, a, b);
  RequireType(supported);
  RequireMaskAndRepeats<T>(mask, repeats);
  for (size_t repeat = 0; repeat < repeats; ++repeat) {
    for (size_t lane = 0; lane < mask; ++lane) {
      to.Write(Strided<T>(repeat, lane, strides.dstBlkStride, strides.dstRepStride),
               Apply<T>(function, a.Read(Strided<T>(repeat, lane, strides.src0BlkStride, strides.src0RepStride)),
                        b.Read(Strided<T>(repeat, lane, strides.src1BlkStride, strides.src1RepStride))));
    }
  }
}

// Pairwise, as the chip adds. The results' stride counts elements.
template <typename T, typename Function>
void ReduceRepeats(const char* name, Function function, const LocalTensor<T>& to, const LocalTensor<T>& from,
                   size_t mask, size_t repeats, size_t to_stride, size_t block_stride, size_t repeat_stride) {
  Issue(name, PIPE_V, from);
  RequireAligned(2 * sizeof(T), to);  // CANN 9 demands it of a maximum, though its manual does not.
  RequireType(kComputesFloats<T>);
  RequireMaskAndRepeats<T>(mask, repeats);
  std::vector<Lane<T>> lanes(mask);
  for (size_t repeat = 0; repeat < repeats; ++repeat) {
    for (size_t lane = 0; lane < mask; ++lane) {
      lanes[lane] = from.Read(Strided<T>(repeat, lane, block_stride, repeat_stride));
    }
    for (size_t distance = 1; distance < mask; distance *= 2) {
      for (size_t lane = 0; lane + distance < mask; lane += 2 * distance) {
        lanes[lane] = Apply<T>(function, lanes[lane], lanes[lane + distance]);
      }
    }
    to.Write(repeat * to_stride, lanes[0]);
  }
}

}  // namespace emulator

namespace AscendC {

template <typename T>
void Sub(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams& strides) {
  emulator::MapRepeats("Sub", emulator::kComputes<T>, std::minus<>(), to, a, b, mask, repeats, strides);
}

template <typename T>
void Mul(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams& strides) {
  emulator::MapRepeats("Mul", emulator::kComputes<T>, std::multiplies<>(), to, a, b, mask, repeats, strides);
}

template <typename T>
void Div(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams& strides) {
  emulator::MapRepeats("Div", emulator::kComputesFloats<T>, std::divides<>(), to, a, b, mask, repeats, strides);
}

template <typename T>
void WholeReduceSum(const LocalTensor<T>& to, const LocalTensor<T>& from, int32_t mask, int32_t repeats,
                    int32_t to_stride, int32_t block_stride, int32_t repeat_stride) {
  emulator::ReduceRepeats("WholeReduceSum", std::plus<>(), to, from, mask, repeats, to_stride, block_stride,
                          repeat_stride);
}

template <typename T>
void WholeReduceMax(const LocalTensor<T>& to, const LocalTensor<T>& from, int32_t mask, int32_t repeats,
                    int32_t to_stride, int32_t block_stride, int32_t repeat_stride, ReduceOrder) {
  emulator::ReduceRepeats("WholeReduceMax", emulator::kLarger, to, from, mask, repeats, to_stride, block_stride,
                          repeat_stride);
}

// Each repeat fills eight blocks, one with each of eight elements.
template <typename T>
void Brcb(const LocalTensor<T>& to, const LocalTensor<T>& from, uint8_t repeats, const BrcbRepeatParams& strides) {
  emulator::Issue("Brcb", PIPE_V, to, from);
  emulator::RequireType(sizeof(T) == 2 || sizeof(T) == 4);
  emulator::Require(strides.dstBlkStride > 0, "a block stride is zero");
  emulator::Require(to.buffer() != from.buffer(), "a result overlaps an operand");
  for (size_t repeat = 0; repeat < repeats; ++repeat) {
    for (size_t lane = 0; lane < emulator::kRepeatBytes / sizeof(T); ++lane) {
      to.Write(emulator::Strided<T>(repeat, lane, strides.dstBlkStride, strides.dstRepStride),
               from.Read(repeat * 8 + lane * sizeof(T) / emulator::kBlockBytes));
    }
  }
}

}  // namespace AscendC
