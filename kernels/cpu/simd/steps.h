// Work on one row that lies between the products.
#pragma once

#include "core/level.h"
#include "simd/floats.h"

namespace moe_fuse {
namespace {

inline void CombineToken(const CombineJob& job, int64_t token) {
  const auto [type, rows, y, inverse, mix, k, width] = job;
  const int64_t size = SizeOf(type);
  for (int64_t i = 0; i < width; i += kLanes) {
    Float sum = {};
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice) {
      const Float row = LoadFloats(type, rows + (inverse[choice] * width + i) * size, width - i);
      sum = Fma(row, Splat(mix ? mix[choice] : 1), sum);
    }
    StoreFloats(type, sum, y + (token * width + i) * size, width - i);
  }
}

inline void AddOrMultiplyRow(bool multiplies, Operand a, Operand b, int64_t width, float* y) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const auto load = [&](Operand x) { return x.repeats ? Splat(*x.first) : LoadUpTo(x.first + i, width - i); };
    StoreUpTo(multiplies ? load(a) * load(b) : load(a) + load(b), y + i, width - i);
  }
}

inline void RmsNormRow(const float* x, int64_t width, float epsilon, float* y) {
  Float squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Float value = LoadUpTo(x + i, width - i);
    squares = Fma(value, value, squares);
  }
  const float total = Reduce<float>(squares, [](auto a, auto b) { return a + b; });
  const float factor = 1 / __builtin_sqrtf(total / static_cast<float>(width) + epsilon);
  for (int64_t i = 0; i < width; i += kLanes) StoreUpTo(LoadUpTo(x + i, width - i) * factor, y + i, width - i);
}

}  // namespace
}  // namespace moe_fuse
