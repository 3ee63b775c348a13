// Ascend C's lane-by-lane calls on the first n elements.
#pragma once

#include <cmath>
#include <functional>

#include "api/tensors.h"

namespace emulator {

using AscendC::LocalTensor;

// The type in which lanes are computed. Integers wrap, as on the chip.
template <typename T>
using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, float>;

template <typename T>
constexpr bool kComputesFloats = kOneOf<T, half, float>;
template <typename T>
constexpr bool kComputes = kOneOf<T, half, float, int16_t, int32_t>;

template <typename T, typename Function, typename... Ts>
Lane<T> Apply(Function function, Lane<Ts>... lanes) {
  return {static_cast<T>(function(static_cast<Wide<Ts>>(lanes.value)...)), (lanes.defined && ...)};
}

// A result may replace an operand, or lie clear of it.
template <typename T, typename U>
void RequireSameOrApart(const LocalTensor<T>& to, const LocalTensor<U>& from, size_t count) {
  if (sizeof(T) != sizeof(U) || to.address() != from.address()) {
    RequireApart(to, count, from, count);
  }
}

template <typename T, typename Function, typename... Ts>
void Map(const char* name, bool supported, size_t count, Function function, const LocalTensor<T>& to,
         const LocalTensor<Ts>&... from) {
  Issue(name, PIPE_V, to, from...);
  RequireType(supported);
  (RequireSameOrApart(to, from, count), ...);
  for (size_t i = 0; i < count; ++i) {
    to.Write(i, Apply<T>(function, from.Read(i)...));
  }
}

template <typename T, typename Function>
void MapWithScalar(const char* name, size_t count, Function function, const LocalTensor<T>& to,
                   const LocalTensor<T>& from, T scalar) {
  Map(name, kComputes<T>, count, [&](Wide<T> x) { return function(x, static_cast<Wide<T>>(scalar)); }, to, from);
}

// Both pass a NaN on.
inline constexpr auto kLarger = [](auto a, auto b) { return a > b || std::isnan(a) ? a : b; };
inline constexpr auto kSmaller = [](auto a, auto b) { return a < b || std::isnan(a) ? a : b; };

}  // namespace emulator

namespace AscendC {

#define EMULATOR_BINARY(Name, supported, function)                                                       \
  template <typename T>                                                                                  \
  void Name(const LocalTensor<T>& to, const LocalTensor<T>& a, const LocalTensor<T>& b, int32_t count) { \
    emulator::Map(#Name, emulator::supported<T>, count, function, to, a, b);                             \
  }
EMULATOR_BINARY(Add, kComputes, std::plus<>())
EMULATOR_BINARY(Sub, kComputes, std::minus<>())
EMULATOR_BINARY(Mul, kComputes, std::multiplies<>())
EMULATOR_BINARY(Div, kComputesFloats, std::divides<>())
EMULATOR_BINARY(Max, kComputes, emulator::kLarger)
EMULATOR_BINARY(Min, kComputes, emulator::kSmaller)
#undef EMULATOR_BINARY

#define EMULATOR_WITH_SCALAR(Name, function)                                                 \
  template <typename T>                                                                      \
  void Name(const LocalTensor<T>& to, const LocalTensor<T>& from, T scalar, int32_t count) { \
    emulator::MapWithScalar(#Name, count, function, to, from, scalar);                       \
  }
EMULATOR_WITH_SCALAR(Adds, std::plus<>())
EMULATOR_WITH_SCALAR(Muls, std::multiplies<>())
EMULATOR_WITH_SCALAR(Maxs, emulator::kLarger)
EMULATOR_WITH_SCALAR(Mins, emulator::kSmaller)
#undef EMULATOR_WITH_SCALAR

template <typename T>
void Axpy(const LocalTensor<T>& to, const LocalTensor<T>& from, T scalar, int32_t count) {
  const auto add_scaled = [&](float sum, float x) { return sum + static_cast<float>(scalar) * x; };
  emulator::Map("Axpy", emulator::kComputesFloats<T>, count, add_scaled, to, to, from);
}

template <typename T>
void Exp(const LocalTensor<T>& to, const LocalTensor<T>& from, int32_t count) {
  emulator::Map("Exp", emulator::kComputesFloats<T>, count, [](float x) { return std::exp(x); }, to, from);
}

// A library function: several instructions that use `space`, and do not work in place.
template <typename T>
void Erf(const LocalTensor<T>& to, const LocalTensor<T>& from, const LocalTensor<uint8_t>& space, uint32_t count) {
  constexpr size_t kTemporaries = 3;
  emulator::Map("Erf", emulator::kComputesFloats<T>, count, [](float x) { return std::erf(x); }, to, from);
  emulator::RequireApart(to, count, from, count);
  emulator::RequireAligned(emulator::kBlockBytes, space);
  for (size_t i = 0; i < kTemporaries * count; ++i) {
    space.ReinterpretCast<float>().Write(i, {0, false});
  }
}

template <typename T>
void Duplicate(const LocalTensor<T>& to, T value, int32_t count) {
  emulator::Map("Duplicate", sizeof(T) == 2 || sizeof(T) == 4, count, [&] { return value; }, to);
}

// The library writes the first block from the scalar pipe, and makes the vector pipe wait for that.
template <typename T>
void ArithProgression(const LocalTensor<T>& to, T first, T step, int32_t count) {
  constexpr int32_t kBlock = emulator::kBlockBytes / sizeof(T);
  for (int32_t i = 0; i < std::min(count, kBlock); ++i) {
    to.SetValue(i, first + step * i);
  }
  if (count > kBlock) {
    emulator::Pipes& pipes = emulator::ThisCore().pipes;
    pipes.WaitReserved(pipes.SetReserved(PIPE_S, PIPE_V));
    int32_t i = 0;
    emulator::Map("ArithProgression", emulator::kComputes<T>, count, [&] { return first + step * i++; }, to);
  }
}

enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR };

// Two to a byte, the low half first.
struct int4b_t {};

template <typename To, typename From>
void Cast(const LocalTensor<To>& to, const LocalTensor<From>& from, RoundMode mode, uint32_t count) {
  using emulator::kOneOf;
  if constexpr (kOneOf<From, int4b_t>) {
    const LocalTensor<int8_t> bytes = from.template ReinterpretCast<int8_t>();
    emulator::Issue("Cast", PIPE_V, to, bytes);
    emulator::RequireType(kOneOf<To, half> && mode == RoundMode::CAST_NONE);
    emulator::Require(count % 2 == 0, "a count of 4-bit values is odd");
    emulator::RequireApart(to, count, bytes, count / 2);
    for (size_t i = 0; i < count; ++i) {
      const auto field = [i](int64_t byte) { return static_cast<float>((((byte >> 4 * (i % 2)) & 15) ^ 8) - 8); };
      to.Write(i, emulator::Apply<To>(field, bytes.Read(i / 2)));
    }
  } else if constexpr (kOneOf<From, int8_t>) {
    emulator::Map("Cast", kOneOf<To, half> && mode == RoundMode::CAST_NONE, count, [](float x) { return x; }, to, from);
  } else if constexpr (kOneOf<To, int32_t> && kOneOf<From, float>) {
    const auto floor = [](float x) { return std::fmax(std::fmin(std::floor(double{x}), INT32_MAX), INT32_MIN); };
    emulator::Map("Cast", mode == RoundMode::CAST_FLOOR, count, floor, to, from);
  } else {
    const bool widens = kOneOf<To, float> && kOneOf<From, half, bfloat16_t, int32_t> && mode == RoundMode::CAST_NONE;
    const bool narrows = kOneOf<From, float> && kOneOf<To, half, bfloat16_t> && mode == RoundMode::CAST_RINT;
    emulator::Map("Cast", widens || narrows, count, [](float x) { return x; }, to, from);
  }
}

}  // namespace AscendC
