// The kernels as they are built: one entry function for each operator and pair of types.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <tuple>

#include "api/graph.h"
#include "chip/fault.h"
#include "chip/numbers.h"

namespace emulator {

// The GE type, and the types of the first input and the first output.
using Variant = std::tuple<std::string, ge::DataType, ge::DataType>;
using Entry = std::function<void(const std::vector<uint8_t*>&)>;

inline std::map<Variant, Entry> entries;

template <typename T>
inline constexpr ge::DataType kDataType = ge::DT_UNDEFINED;
template <>
inline constexpr ge::DataType kDataType<float> = ge::DT_FLOAT;
template <>
inline constexpr ge::DataType kDataType<half> = ge::DT_FLOAT16;
template <>
inline constexpr ge::DataType kDataType<bfloat16_t> = ge::DT_BF16;
template <>
inline constexpr ge::DataType kDataType<int32_t> = ge::DT_INT32;

template <typename In, typename Out, typename... Addresses>
bool AddVariant(const char* type, void (*kernel)(Addresses...)) {
  entries[{type, kDataType<In>, kDataType<Out>}] = [kernel](const std::vector<uint8_t*>& arguments) {
    std::array<uint8_t*, sizeof...(Addresses)> addresses;
    Require(arguments.size() == addresses.size(), "the kernel's parameters are not those of its definition");
    std::copy(arguments.begin(), arguments.end(), addresses.begin());
    std::apply(kernel, addresses);
  };
  return true;
}

}  // namespace emulator
