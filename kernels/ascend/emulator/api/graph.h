// The types of CANN's graph engine (GE) that host code and plugins both see.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ge {

using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0;
constexpr graphStatus GRAPH_FAILED = 0xFFFFFFFF;

// With ONNX's numbers, not GE's: no host code may depend on them.
enum DataType : int32_t { DT_UNDEFINED = 0, DT_FLOAT = 1, DT_INT8 = 3, DT_INT32 = 6, DT_FLOAT16 = 10, DT_BF16 = 16 };
enum Format { FORMAT_ND };

class AscendString {
 public:
  AscendString() = default;
  AscendString(const char* text) : text_(text) {}

  const char* GetString() const { return text_.c_str(); }

 private:
  std::string text_;
};

struct Operator {
  graphStatus GetAttr(const char* name, AscendString& value) const {
    const auto found = texts.find(name);
    if (found == texts.end()) {
      return GRAPH_FAILED;
    }
    value = found->second.c_str();
    return GRAPH_SUCCESS;
  }

  void SetAttr(const char* name, int64_t value) { integers[name] = value; }

  std::map<std::string, std::string> texts;
  std::map<std::string, int64_t> integers;
};

}  // namespace ge
