// Applies a plain or gated activation to float32 products and narrows the result.
#pragma once

#include "moe_fuse_tiles.h"

namespace moe_fuse {

enum class ActivationKind : uint32_t { kNone, kRelu, kRelu2, kSilu, kGelu, kGeluTanh, kSigmoid, kTanh };

template <typename T>
class Activator {
 public:
  __aicore__ inline Activator(const MoeFuseActivationTiling& tiling, GM_ADDR products, GM_ADDR y)
      : tiling_(tiling),
        halves_(tiling.gated ? 2 : 1),
        products_(Global<float>(products)),
        writer_(y, tiling.columns, TileLanes(tiling)),
        first_(NewBuffer<float>(TileLanes(tiling))),
        second_(NewBuffer<float>(TileLanes(tiling))),
        library_space_(NewBuffer<uint8_t>(kErfTemporaries * RoundUp(TileLanes(tiling) * sizeof(float), kRepeatBytes))) {
    InitQueue<float>(queue_, halves_ * TileLanes(tiling));
  }

  __aicore__ inline void Process(const Tile& tile) {
    const uint32_t count = tile.extent.Lanes();
    LocalTensor<float> gate = ReadHalves(tile);
    Clip(gate, kMinusInfinityBits, tiling_.gate_max_bits, count);
    Activate(gate, count);
    if (tiling_.gated) {
      MultiplyByUp(gate, gate[count], count);
    }
    writer_.Write(tile, gate);
    queue_.FreeTensor(gate);
  }

 private:
  static constexpr uint32_t kErfTemporaries = 3;

  // The tile's gate columns, followed by its up columns.
  __aicore__ inline LocalTensor<float> ReadHalves(const Tile& tile) {
    const uint32_t row_length = halves_ * tiling_.columns;
    const LocalTensor<float> both = queue_.AllocTensor<float>();
    for (uint32_t part = 0; part < halves_; ++part) {
      Load(both[part * tile.extent.Lanes()], products_[tile.Start(row_length) + part * tiling_.columns], tile.extent,
           row_length - tile.extent.columns);
    }
    queue_.EnQue(both);
    return queue_.DeQue<float>();
  }

  __aicore__ inline void Clip(const LocalTensor<float>& x, uint32_t lowest_bits, uint32_t highest_bits,
                              uint32_t count) {
    if (lowest_bits != kMinusInfinityBits) {
      Maxs(x, x, FloatFromBits(lowest_bits), count);
      PipeBarrier<PIPE_V>();
    }
    if (highest_bits != kInfinityBits) {
      Mins(x, x, FloatFromBits(highest_bits), count);
      PipeBarrier<PIPE_V>();
    }
  }

  __aicore__ inline void MultiplyByUp(const LocalTensor<float>& gate, const LocalTensor<float>& up, uint32_t count) {
    Clip(up, tiling_.up_min_bits, tiling_.up_max_bits, count);
    if (tiling_.up_offset_bits != 0) {
      Adds(up, up, FloatFromBits(tiling_.up_offset_bits), count);
      PipeBarrier<PIPE_V>();
    }
    Mul(gate, gate, up, count);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void Activate(const LocalTensor<float>& x, uint32_t count) {
    switch (static_cast<ActivationKind>(tiling_.activation)) {
      case ActivationKind::kNone:
        return;
      case ActivationKind::kRelu:
        return Clip(x, 0, kInfinityBits, count);
      case ActivationKind::kRelu2:
        return SquaredRelu(x, count);
      case ActivationKind::kSilu:
        return MultiplyBySigmoid(x, x, FloatFromBits(tiling_.alpha_bits), count);
      case ActivationKind::kGelu:
        return ExactGelu(x, count);
      case ActivationKind::kGeluTanh:
        return TanhGelu(x, count);
      case ActivationKind::kSigmoid:
        return ApplySigmoid(x, first_, count);
      case ActivationKind::kTanh:
        return ApplyTanh(x, count);
    }
  }

  __aicore__ inline void SquaredRelu(const LocalTensor<float>& x, uint32_t count) {
    Clip(x, 0, kInfinityBits, count);
    Mul(x, x, x, count);
    PipeBarrier<PIPE_V>();
  }

  // Lambert's fraction, x / (1 + x^2 / (3 + x^2 / (5 + ...))). The library's Tanh cancels for small x.
  __aicore__ inline void ApplyTanh(const LocalTensor<float>& x, uint32_t count) {
    constexpr uint32_t kNineBits = 0x41100000;  // Past 9, tanh rounds to 1.
    constexpr uint32_t kMinusNineBits = 0xC1100000;
    constexpr int32_t kDeepestTerm = 29;
    Clip(x, kMinusNineBits, kNineBits, count);
    Mul(first_, x, x, count);
    Duplicate(second_, static_cast<float>(kDeepestTerm), count);
    PipeBarrier<PIPE_V>();
    for (int32_t term = kDeepestTerm - 2; term > 0; term -= 2) {
      Div(second_, first_, second_, count);
      PipeBarrier<PIPE_V>();
      Adds(second_, second_, static_cast<float>(term), count);
      PipeBarrier<PIPE_V>();
    }
    Div(x, x, second_, count);
    PipeBarrier<PIPE_V>();
  }

  // x *= sigmoid(slope * argument)
  __aicore__ inline void MultiplyBySigmoid(const LocalTensor<float>& x, const LocalTensor<float>& argument, float slope,
                                           uint32_t count) {
    SigmoidDivisor(first_, argument, slope, count);
    Div(x, x, first_, count);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void ExactGelu(const LocalTensor<float>& x, uint32_t count) {
    constexpr float kRootOfHalf = 0.70710678f;
    Muls(first_, x, kRootOfHalf, count);
    PipeBarrier<PIPE_V>();
    Erf(second_, first_, library_space_, count);
    Muls(x, x, 0.5f, count);
    PipeBarrier<PIPE_V>();
    Adds(second_, second_, 1.0f, count);
    PipeBarrier<PIPE_V>();
    Mul(x, x, second_, count);
    PipeBarrier<PIPE_V>();
  }

  // (1 + tanh(z)) / 2 is sigmoid(2z), which is cheaper and does not cancel for negative z.
  __aicore__ inline void TanhGelu(const LocalTensor<float>& x, uint32_t count) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912f;
    Mul(first_, x, x, count);
    PipeBarrier<PIPE_V>();
    Muls(first_, first_, 0.044715f, count);
    PipeBarrier<PIPE_V>();
    Adds(first_, first_, 1.0f, count);
    PipeBarrier<PIPE_V>();
    Mul(first_, first_, x, count);
    PipeBarrier<PIPE_V>();
    MultiplyBySigmoid(x, first_, kTwiceRootOfTwoOverPi, count);
  }

  const MoeFuseActivationTiling& tiling_;
  uint32_t halves_;
  GlobalTensor<float> products_;
  TileWriter<T> writer_;
  LocalTensor<float> first_;
  LocalTensor<float> second_;
  LocalTensor<uint8_t> library_space_;
  TQue<TPosition::VECIN, 1> queue_;
};

}  // namespace moe_fuse
