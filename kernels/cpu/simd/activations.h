// The activation functions, to within a few float32 roundings.
#pragma once

#include "core/operators.h"
#include "simd/floats.h"

namespace moe_fuse {
namespace {

// Coefficients from the highest power down.
template <class... Rest>
MOE_FUSE_INLINE Float Polynomial(Float x, float highest, Rest... rest) {
  Float value = Splat(highest);
  ((value = Fma(value, x, Splat(rest))), ...);
  return value;
}

// e^x = power * (1 + excess)
struct Exponential {
  Float power, excess;
};

MOE_FUSE_INLINE Exponential SplitExp(Float x) {
  // At these ends the power's exponent field is 0 and 255: zero and infinity.
  x = Min(Max(x, Splat(-88)), Splat(89));
  const Bits exponent = RoundProduct(x, Splat(1.44269504f));
  const Float n = Convert<Float>(BitCast<Int>(exponent));
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Float r = Fma(n, Splat(-1.42860682e-6f), Fma(n, Splat(-0x1.62e4p-1f), x));
  // The Taylor series: for |r| <= ln(2) / 2 the next term is below 1e-8.
  const Float series = Polynomial(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f);
  return {BitCast<Float>((exponent + 127) << 23), r * series};
}

MOE_FUSE_INLINE Float Exp(Float x) {
  const Exponential e = SplitExp(x);
  return e.power * (1 + e.excess);
}

// value * sigmoid(x)
MOE_FUSE_INLINE Float TimesSigmoid(Float value, Float x) { return value / (1 + Exp(-x)); }

MOE_FUSE_INLINE Float Tanh(Float x) {
  const Exponential e = SplitExp(2 * Min(x, Splat(10)));       // from there on, tanh rounds to 1
  const Float less_one = Fma(e.power, e.excess, e.power - 1);  // e^2x - 1, without cancelling near 0
  return less_one / (less_one + 2);
}

// By Abramowitz and Stegun's formula 7.1.26 for erfc, which errs by at most 1.5e-7.
MOE_FUSE_INLINE Float Gelu(Float x) {
  const Float z = BitCast<Float>(MagnitudeBits(x)) * 0.70710678f, t = 1 / Fma(z, Splat(0.3275911f), Splat(1));
  const Float series = Polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Float tail = 0.5f * t * series * Exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

MOE_FUSE_INLINE Float Activate(const GroupedMatmul& op, Float gate) {
  const Float x = Min(gate, Splat(op.gate_max));
  switch (op.activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return Max(x, Float{});
    case Activation::kRelu2:
      return Max(x, Float{}) * Max(x, Float{});
    case Activation::kSilu:
      return TimesSigmoid(x, op.alpha * x);
    case Activation::kGelu:
      return Gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return TimesSigmoid(x, 2 * 0.79788456f * x * Fma(x * x, Splat(0.044715f), Splat(1)));
    case Activation::kSigmoid:
      return TimesSigmoid(Splat(1), x);
    case Activation::kTanh:
      return Tanh(x);
  }
  return x;
}

MOE_FUSE_INLINE Float ActivateGated(const GroupedMatmul& op, Float gate, Float up) {
  return Activate(op, gate) * (Min(Max(up, Splat(op.up_min)), Splat(op.up_max)) + op.up_offset);
}

}  // namespace
}  // namespace moe_fuse
