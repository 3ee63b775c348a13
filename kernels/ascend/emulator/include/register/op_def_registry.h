// The emulator's stand-in for CANN's operator definitions. Members in lower case are the emulator's own.
#pragma once

#include <deque>

#include "api/contexts.h"

namespace ops {

enum Option { OPTIONAL, REQUIRED };

struct OpParamDef {
  OpParamDef& ParamType(Option option) {
    presence = option;
    return *this;
  }

  OpParamDef& DataType(const std::vector<ge::DataType>& list) {
    types = list;
    return *this;
  }

  OpParamDef& Format(const std::vector<ge::Format>& list) {
    emulator::Require(list.size() == types.size(), "an operator has unequal numbers of formats and types");
    return *this;
  }

  OpParamDef& UnknownShapeFormat(const std::vector<ge::Format>& list) { return Format(list); }

  Option presence = REQUIRED;
  std::vector<ge::DataType> types;
};

// Only required integers.
struct OpAttrDef {
  OpAttrDef& AttrType(Option) { return *this; }
  OpAttrDef& Int() { return *this; }

  std::string name;
};

struct OpAICoreDef {
  OpAICoreDef& SetTiling(ge::graphStatus (*function)(gert::TilingContext*)) {
    tile = function;
    return *this;
  }

  void AddConfig(const char* /*chip*/) {}

  ge::graphStatus (*tile)(gert::TilingContext*) = nullptr;
};

struct OpDef {
  explicit OpDef(const char* /*type*/) {}

  OpParamDef& Input(const char* /*name*/) { return inputs.emplace_back(); }
  OpParamDef& Output(const char* /*name*/) { return outputs.emplace_back(); }
  OpAttrDef& Attr(const char* name) { return attributes.emplace_back(OpAttrDef{name}); }
  OpAICoreDef& AICore() { return core; }

  OpDef& SetInferShape(ge::graphStatus (*function)(gert::InferShapeContext*)) {
    infer_shapes = function;
    return *this;
  }

  OpDef& SetInferDataType(ge::graphStatus (*function)(gert::InferDataTypeContext*)) {
    infer_types = function;
    return *this;
  }

  std::deque<OpParamDef> inputs, outputs;
  std::deque<OpAttrDef> attributes;
  OpAICoreDef core;
  ge::graphStatus (*infer_shapes)(gert::InferShapeContext*) = nullptr;
  ge::graphStatus (*infer_types)(gert::InferDataTypeContext*) = nullptr;
};

}  // namespace ops

namespace emulator {

// By GE type.
inline std::map<std::string, ops::OpDef> definitions;

}  // namespace emulator

#define OP_ADD(Type) \
  [[maybe_unused]] static const bool added_##Type = emulator::definitions.emplace(#Type, Type(#Type)).second
