// What the operators' host code shares. CANN builds this folder as C++11.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <vector>

#include "register/op_def_registry.h"

namespace moe_fuse {

constexpr int64_t kMaxExperts = 512;
constexpr int64_t kMaxCount = INT32_MAX;
constexpr int64_t kUnknown = -1;

inline int64_t DivideUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
inline int64_t RoundUp(int64_t value, int64_t unit) { return DivideUp(value, unit) * unit; }
inline bool Within(int64_t value, int64_t lowest, int64_t highest) { return lowest <= value && value <= highest; }

inline int64_t Confine(int64_t value, int64_t lowest, int64_t highest) {
  return std::max(lowest, std::min(value, highest));
}

// Every attribute is a required integer.
template <typename Context>
int64_t Attribute(const Context* context, size_t index) {
  return *context->GetAttrs()->template GetAttrPointer<int64_t>(index);
}

// While shapes are inferred, a size or a whole rank can be unknown.
inline int64_t Size(const gert::Shape& shape, size_t axis) {
  return axis < shape.GetDimNum() ? std::max(shape.GetDim(axis), kUnknown) : kUnknown;
}

inline int64_t InputSize(const gert::InferShapeContext* context, size_t input, size_t axis) {
  return Size(*context->GetInputShape(input), axis);
}

inline int64_t InputSize(const gert::TilingContext* context, size_t input, size_t axis) {
  return Size(context->GetInputShape(input)->GetStorageShape(), axis);
}

inline bool HasInput(const gert::TilingContext* context, size_t input) {
  return context->GetOptionalInputShape(input) != nullptr;
}

inline bool InputIs(const gert::TilingContext* context, size_t input, const gert::Shape& shape) {
  return context->GetInputShape(input)->GetStorageShape() == shape;
}

inline ge::graphStatus Refuse(const gert::TilingContext* context, const char* reason) {
  std::fprintf(stderr, "%s: %s\n", context->GetNodeType(), reason);
  return ge::GRAPH_FAILED;
}

inline ge::graphStatus InferTypeOfFirstInput(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, context->GetInputDataType(0));
}

// The first attribute is ONNX's number for the output's type.
inline ge::graphStatus InferTypeFromAttribute(gert::InferDataTypeContext* context) {
  switch (Attribute(context, 0)) {
    case 1:
      return context->SetOutputDataType(0, ge::DT_FLOAT);
    case 10:
      return context->SetOutputDataType(0, ge::DT_FLOAT16);
    case 16:
      return context->SetOutputDataType(0, ge::DT_BF16);
    default:
      return ge::GRAPH_FAILED;
  }
}

// An operator for Atlas A2 on ND tensors. Entry i of every list of types belongs to variant i; a list of one is for
// all.
class Definition : public ops::OpDef {
 protected:
  using Types = std::vector<ge::DataType>;

  Definition(const char* name, size_t variants) : OpDef(name), variants_(variants) {}

  static Types Floats() { return {ge::DT_FLOAT16, ge::DT_BF16, ge::DT_FLOAT}; }

  void Takes(const char* name, const Types& types) { Describe(Input(name), ops::REQUIRED, types); }
  void MayTake(const char* name, const Types& types) { Describe(Input(name), ops::OPTIONAL, types); }
  void Gives(const char* name, const Types& types) { Describe(Output(name), ops::REQUIRED, types); }

  void HasAttributes(std::initializer_list<const char*> names) {
    for (const char* name : names) {
      Attr(name).AttrType(ops::REQUIRED).Int();
    }
  }

  void Uses(ge::graphStatus (*shapes)(gert::InferShapeContext*), ge::graphStatus (*types)(gert::InferDataTypeContext*),
            ge::graphStatus (*tiling)(gert::TilingContext*)) {
    SetInferShape(shapes).SetInferDataType(types);
    AICore().SetTiling(tiling).AddConfig("ascend910b");
  }

 private:
  void Describe(ops::OpParamDef& tensor, ops::Option presence, const Types& types) const {
    const std::vector<ge::Format> formats(variants_, ge::FORMAT_ND);
    tensor.ParamType(presence)
        .DataType(types.size() == 1 ? Types(variants_, types[0]) : types)
        .Format(formats)
        .UnknownShapeFormat(formats);
  }

  size_t variants_;
};

}  // namespace moe_fuse
