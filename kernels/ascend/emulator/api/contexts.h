// What GE gives to an operator's inference and tiling functions. Members in lower case are the emulator's own.
#pragma once

#include <array>

#include "api/graph.h"
#include "chip/core.h"

namespace gert {

struct Shape {
  Shape() = default;
  Shape(std::initializer_list<int64_t> list) : sizes(list) {}

  size_t GetDimNum() const { return sizes.size(); }
  int64_t GetDim(size_t axis) const { return sizes.at(axis); }
  bool operator==(const Shape& other) const { return sizes == other.sizes; }

  std::vector<int64_t> sizes;
};

struct TensorDescription {
  const Shape& GetStorageShape() const { return shape; }
  ge::DataType GetDataType() const { return type; }

  Shape shape;
  ge::DataType type = ge::DT_UNDEFINED;
};

struct Node {
  template <typename T>
  const T* GetAttrPointer(size_t index) const {
    return &attributes.at(index);
  }

  std::string type;
  std::vector<int64_t> attributes;
  std::vector<TensorDescription> inputs, outputs;
};

class Context {
 public:
  explicit Context(Node& node) : node_(node) {}

  const char* GetNodeType() const { return node_.type.c_str(); }
  const Node* GetAttrs() const { return &node_; }

 protected:
  Node& node_;
};

class InferShapeContext : public Context {
 public:
  using Context::Context;

  const Shape* GetInputShape(size_t index) const { return &node_.inputs.at(index).shape; }
  Shape* GetOutputShape(size_t index) { return &node_.outputs.at(index).shape; }
};

class InferDataTypeContext : public Context {
 public:
  using Context::Context;

  ge::DataType GetInputDataType(size_t index) const { return node_.inputs.at(index).type; }

  ge::graphStatus SetOutputDataType(size_t index, ge::DataType type) {
    node_.outputs.at(index).type = type;
    return ge::GRAPH_SUCCESS;
  }
};

class TilingData {
 public:
  void* GetData() { return bytes_.data(); }
  size_t GetCapacity() const { return bytes_.size(); }
  void SetDataSize(size_t size) { bytes_.resize(size); }

 private:
  std::vector<uint8_t> bytes_ = std::vector<uint8_t>(2048);
};

class TilingContext : public Context {
 public:
  TilingContext(Node& node, const emulator::Chip& chip) : Context(node), chip_(chip) {}

  const emulator::Chip* GetPlatformInfo() const { return &chip_; }
  const TensorDescription* GetInputShape(size_t index) const { return &node_.inputs.at(index); }
  const TensorDescription* GetInputDesc(size_t index) const { return &node_.inputs.at(index); }
  const TensorDescription* GetOutputDesc(size_t index) const { return &node_.outputs.at(index); }

  const TensorDescription* GetOptionalInputShape(size_t index) const {
    return index < node_.inputs.size() ? &node_.inputs[index] : nullptr;
  }

  TilingData* GetRawTilingData() { return &data_; }
  size_t* GetWorkspaceSizes(size_t /*count*/) { return &workspace_bytes; }
  void SetScheduleMode(uint32_t mode) { all_at_once = mode == 1; }

  ge::graphStatus SetBlockDim(uint32_t count) {
    blocks = count;
    return ge::GRAPH_SUCCESS;
  }

  uint32_t blocks = 0;
  bool all_at_once = false;
  size_t workspace_bytes = 0;

 private:
  emulator::Chip chip_;
  TilingData data_;
};

}  // namespace gert
