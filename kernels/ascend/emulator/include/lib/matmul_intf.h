// The emulator's stand-in for the Matmul API on a cube core, for ND operands in global memory and a transposed B.
// The library orders its own pipes, so a whole product is one instruction here.
#pragma once

#include <numeric>

#include "kernel_operator.h"
#include "tiling/tiling_api.h"

namespace emulator {

// Sums in float32. The lengths are multiples of 16, and separate sums let the compiler use vectors.
inline float Dot(const float* a, const float* b, size_t length) {
  std::array<float, kFractal> sums = {};
  for (size_t first = 0; first < length; first += kFractal) {
    for (size_t i = 0; i < kFractal; ++i) {
      sums[i] += a[first + i] * b[first + i];
    }
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0f);
}

template <typename T>
void ReadWide(float* to, const AscendC::GlobalTensor<T>& from, size_t count) {
  const T* narrow = from.Read(count);
  std::transform(narrow, narrow + count, to, [](T value) { return static_cast<float>(value); });
}

template <typename T>
constexpr matmul_tiling::DataType kCubeType = kOneOf<T, half>         ? matmul_tiling::DataType::DT_FLOAT16
                                              : kOneOf<T, bfloat16_t> ? matmul_tiling::DataType::DT_BF16
                                                                      : matmul_tiling::DataType::DT_FLOAT;

}  // namespace emulator

namespace AscendC {

enum class CubeFormat { ND };

struct MatmulConfig {};
inline constexpr MatmulConfig CFG_MDL;

// The last is `enUnitFlag`. None of them changes a result.
constexpr MatmulConfig GetMDLConfig(bool, bool, uint32_t, bool, bool, bool, bool) { return {}; }

template <TPosition position, CubeFormat format, typename Element, bool transposed = false>
struct MatmulType {
  static_assert(position == TPosition::GM);
  using T = Element;
  static constexpr bool isTrans = transposed;
};

template <typename A, typename B, typename C, typename Bias, const MatmulConfig& config>
class MatmulImpl {
  using In = typename A::T;
  using Out = typename C::T;
  static_assert(std::is_same_v<In, typename B::T> && std::is_same_v<typename Bias::T, float>);
  static_assert(!A::isTrans && B::isTrans);

 public:
  MatmulImpl() {}  // Not defaulted, as in TQueBind.

  void SetSubBlockIdx(uint8_t) {}

  void Init(const optiling::TCubeTiling* tiling, TPipe*) {
    emulator::Enter("Matmul::Init");
    emulator::RequireType(emulator::kOneOf<In, half, bfloat16_t, float> && emulator::kOneOf<Out, In, float>);
    emulator::Require(tiling->operand == emulator::kCubeType<In> && tiling->result == emulator::kCubeType<Out>,
                      "the cube's tiling is for other types");
    RequireBuffersFit(*tiling);
    tiling_ = tiling;
  }

  // It has to come before the calls that describe a product, so it undoes them.
  void SetOrgShape(int /*rows*/, int columns, int depth) {
    SetSingleShape(0, 0, 0);
    a_ = b_ = {};
    bias_.reset();
    row_length_ = columns;
    operand_length_ = depth;
  }

  void SetSingleShape(int rows, int columns, int depth) {
    rows_ = rows;
    columns_ = columns;
    depth_ = depth;
  }

  void SetTensorA(const GlobalTensor<In>& a, bool transposed) {
    emulator::Require(transposed == A::isTrans, "the emulator transposes B and not A");
    a_ = a;
  }

  void SetTensorB(const GlobalTensor<In>& b, bool transposed) {
    emulator::Require(transposed == B::isTrans, "the emulator transposes B and not A");
    b_ = b;
  }

  void SetBias(const GlobalTensor<float>& bias) {
    emulator::Require(tiling_->isBias, "the cube's tiling has no room for a bias");
    bias_ = bias;
  }

  template <bool sync>
  void IterateAll(const GlobalTensor<Out>& c, uint8_t atomic) {
    using emulator::Padded;
    emulator::Core& core = emulator::ThisCore();
    core.Issue("Matmul::IterateAll", PIPE_FIX);
    RequireShapeFits();
    emulator::Require(atomic == 0, "the emulator has no atomic stores");
    core.counts.multiply_adds += rows_ * columns_ * depth_;
    core.counts.padded_multiply_adds += Padded(rows_) * Padded(columns_) * Padded(depth_);
    const std::vector<float> sums = Multiply();
    for (size_t row = 0; row < rows_; ++row) {
      const float* first = &sums[row * columns_];
      std::transform(first, first + columns_, c[row * row_length_].Write(columns_), [](float x) { return Out(x); });
    }
  }

  void End() { tiling_ = nullptr; }

 private:
  static void RequireBuffersFit(const optiling::TCubeTiling& tiling) {
    using emulator::Chip;
    using emulator::Require;
    const size_t a = tiling.baseM * tiling.baseK * sizeof(In), b = tiling.baseN * tiling.baseK * sizeof(In);
    const size_t bias = tiling.isBias * tiling.baseN * sizeof(float);
    Require(2 * std::max(a, b) <= Chip::kL0OperandBytes, "two tiles of an operand do not fit L0");
    Require(a * tiling.depthA1 + b * tiling.depthB1 + bias <= Chip::kL1Bytes, "the operands' buffers do not fit L1");
    Require(tiling.stepKa > 0 && tiling.stepKb > 0 &&
                std::max(tiling.stepKa, tiling.stepKb) % std::min(tiling.stepKa, tiling.stepKb) == 0,
            "one operand's step along K is no multiple of the other's");
  }

  void RequireShapeFits() const {
    using emulator::Require;
    Require(tiling_ != nullptr, "the Matmul object is not initialised");
    Require(rows_ > 0 && columns_ > 0 && depth_ > 0, "a product is empty");
    Require(rows_ <= size_t(tiling_->singleCoreM) && columns_ <= size_t(tiling_->singleCoreN) &&
                depth_ <= size_t(tiling_->singleCoreK),
            "a product is larger than the cube's tiling");
    Require(operand_length_ <= 65535, "an operand's rows are longer than 65535");
  }

  std::vector<float> Multiply() const {
    const size_t pitch = emulator::Padded(depth_);
    std::vector<float> a(rows_ * pitch), b(pitch), bias(columns_), sums(rows_ * columns_);
    for (size_t row = 0; row < rows_; ++row) {
      emulator::ReadWide(&a[row * pitch], a_[row * operand_length_], depth_);
    }
    if (bias_) {
      emulator::ReadWide(bias.data(), *bias_, columns_);
    }
    for (size_t column = 0; column < columns_; ++column) {
      emulator::ReadWide(b.data(), b_[column * operand_length_], depth_);
      for (size_t row = 0; row < rows_; ++row) {
        sums[row * columns_ + column] = bias[column] + emulator::Dot(&a[row * pitch], b.data(), pitch);
      }
    }
    return sums;
  }

  const optiling::TCubeTiling* tiling_ = nullptr;
  size_t row_length_ = 0, operand_length_ = 0, rows_ = 0, columns_ = 0, depth_ = 0;
  GlobalTensor<In> a_, b_;
  std::optional<GlobalTensor<float>> bias_;
};

// The same product, requested by a vector core.
template <typename A, typename B, typename C, typename Bias, const MatmulConfig& config>
using Matmul = MatmulImpl<A, B, C, Bias, config>;

}  // namespace AscendC

#define REGIST_MATMUL_OBJ(pipe, system_workspace, object, tiling) object.Init(tiling, pipe)
