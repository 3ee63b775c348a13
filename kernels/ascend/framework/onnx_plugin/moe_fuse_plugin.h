// Tells ATC's ONNX parser about our nodes. CANN builds this folder as C++11.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "register/register.h"

namespace moe_fuse {

// The node's own domain, and the standard one for a model that may import no other.
inline std::vector<ge::AscendString> OriginTypes(const std::string& type) {
  std::vector<ge::AscendString> origins;
  for (int version = 1; version <= 2; ++version) {  // The second only added to the first.
    origins.emplace_back(("moe_fuse.ascend::" + std::to_string(version) + "::" + type).c_str());
  }
  for (int opset = 11; opset <= 18; ++opset) {
    origins.emplace_back(("ai.onnx::" + std::to_string(opset) + "::" + type).c_str());
  }
  return origins;
}

// What follows `"key":` in a flat JSON object, or nothing.
inline std::string After(const std::string& object, const std::string& key) {
  const size_t colon = object.find(':', object.find('"' + key + '"'));
  return colon == std::string::npos ? std::string() : object.substr(colon + 1);
}

// The parser hands over {"attribute": [{"i": 2, "name": "k", "type": 2}, ...]}, with no "i" for a zero. All our
// attributes are integers with plain names, and the toolkit has no JSON library.
inline domi::Status CopyAttributes(const ge::Operator& node, ge::Operator& op) {
  ge::AscendString attributes;
  if (node.GetAttr("attribute", attributes) != ge::GRAPH_SUCCESS) {
    return domi::SUCCESS;
  }
  constexpr int64_t kOnnxInteger = 2;
  const std::string json = attributes.GetString();
  for (size_t open = json.find('{', json.find('[')); open != std::string::npos; open = json.find('{', open + 1)) {
    const std::string entry = json.substr(open, json.find('}', open) - open);
    if (std::strtoll(After(entry, "type").c_str(), nullptr, 10) != kOnnxInteger) {
      return domi::FAILED;
    }
    const std::string quoted = After(entry, "name");
    const size_t begin = quoted.find('"') + 1;
    const std::string name = quoted.substr(begin, quoted.find('"', begin) - begin);
    op.SetAttr(name.c_str(), static_cast<int64_t>(std::strtoll(After(entry, "i").c_str(), nullptr, 10)));
  }
  return domi::SUCCESS;
}

}  // namespace moe_fuse

#define MOE_FUSE_REGISTER_PLUGIN(type)                   \
  REGISTER_CUSTOM_OP(type)                               \
      .FrameworkType(domi::ONNX)                         \
      .OriginOpType(moe_fuse::OriginTypes(type))         \
      .ParseParamsByOperatorFn(moe_fuse::CopyAttributes) \
      .ImplyType(domi::ImplyType::TVM)
