// The emulator's stand-in for the registry of ATC's parser.
#pragma once

#include <deque>

#include "api/graph.h"

namespace domi {

using Status = uint32_t;
constexpr Status SUCCESS = 0;
constexpr Status FAILED = 0xFFFFFFFF;

enum FrameworkType { ONNX };
enum class ImplyType { TVM };

}  // namespace domi

namespace emulator {

struct Plugin {
  using Parse = domi::Status (*)(const ge::Operator&, ge::Operator&);

  explicit Plugin(const char* type) : type(type) {}

  Plugin& FrameworkType(domi::FrameworkType) { return *this; }
  Plugin& ImplyType(domi::ImplyType) { return *this; }

  Plugin& OriginOpType(const std::vector<ge::AscendString>& list) {
    origins = list;
    return *this;
  }

  Plugin& ParseParamsByOperatorFn(Parse function) {
    parse = function;
    return *this;
  }

  std::string type;
  std::vector<ge::AscendString> origins;
  Parse parse = nullptr;
};

inline std::deque<Plugin> plugins;

}  // namespace emulator

#define EMULATOR_PASTE(a, b) a##b
#define EMULATOR_PLUGIN(number) [[maybe_unused]] static const emulator::Plugin& EMULATOR_PASTE(plugin_, number)
#define REGISTER_CUSTOM_OP(type) EMULATOR_PLUGIN(__COUNTER__) = emulator::plugins.emplace_back(type)
