// Tells onnxruntime the shapes of a node's outputs, so that its optimisers and its memory planner see past the node.
#pragma once

#include <atomic>
#include <random>

#include "binding/session_host.h"

namespace moe_fuse {

// A number, or else a name.
struct Size {
  int64_t value;
  std::string symbol = {};
};

// onnxruntime would take -1 for a size, and equal names for equal sizes. The names may be saved in an optimised model,
// so another process must not repeat them.
inline Size UnknownSize() {
  static std::atomic<uint64_t> next = uint64_t{std::random_device()()} << 32;
  return {-1, "moe_fuse_" + std::to_string(next++)};
}

class ShapeContext {
 public:
  ShapeContext(const ort::Api& api, const ort::ShapeInferContext* context) : api_(api), context_(context) {}

  // kAny for an input that was left out.
  Type InputType(size_t index) const {
    int type = 0;
    if (const ort::TensorInfo* info = Input(index)) Check(api_, api_.GetTensorElementType(info, &type));
    return static_cast<Type>(type);
  }

  // One size of an input that should have `rank` of them.
  Size InputSize(size_t index, size_t axis, size_t rank) const {
    const ort::TensorInfo* info = Input(index);
    size_t found = 0;
    if (info) Check(api_, api_.GetDimensionsCount(info, &found));
    if (found != rank) return UnknownSize();
    std::vector<int64_t> values(rank);
    std::vector<const char*> symbols(rank, "");
    Check(api_, api_.GetDimensions(info, values.data(), rank));
    Check(api_, api_.GetSymbolicDimensions(info, symbols.data(), rank));
    if (values[axis] >= 0) return {values[axis]};
    return *symbols[axis] ? Size{-1, symbols[axis]} : UnknownSize();
  }

  // None if the rank is unknown, which onnxruntime does not tell from a scalar.
  std::vector<Size> InputSizes(size_t index) const {
    size_t rank = 0;
    if (const ort::TensorInfo* info = Input(index)) Check(api_, api_.GetDimensionsCount(info, &rank));
    std::vector<Size> sizes;
    for (size_t axis = 0; axis < rank; ++axis) sizes.push_back(InputSize(index, axis, rank));
    return sizes;
  }

  // A malformed attribute is left for the kernel to refuse.
  Size AttributeSize(const char* name, int64_t more = 0) const {
    const ort::OpAttr* attribute = nullptr;
    int64_t value = 0;
    size_t bytes = 0;
    const bool read = Succeeded(api_, api_.ShapeInferContext_GetAttribute(context_, name, &attribute)) &&
                      Succeeded(api_, api_.ReadOpAttr(attribute, ort::kIntAttribute, &value, sizeof value, &bytes));
    return read && value > 0 && value <= kMaxExtent ? Size{value + more} : UnknownSize();
  }

  void SetOutput(size_t index, Type type, const std::vector<Size>& sizes) const {
    std::vector<int64_t> values;
    std::vector<const char*> symbols;
    for (const Size& size : sizes) {
      values.push_back(size.value);
      symbols.push_back(size.symbol.c_str());
    }
    ort::TensorInfo* info = nullptr;
    Check(api_, api_.CreateTensorTypeAndShapeInfo(&info));
    const std::unique_ptr<ort::TensorInfo, void (*)(ort::TensorInfo*)> owned(info, api_.ReleaseTensorTypeAndShapeInfo);
    Check(api_, api_.SetTensorElementType(info, static_cast<int>(type)));
    Check(api_, api_.SetDimensions(info, values.data(), values.size()));
    Check(api_, api_.SetSymbolicDimensions(info, symbols.data(), symbols.size()));
    Check(api_, api_.ShapeInferContext_SetOutputTypeShape(context_, index, info));
  }

 private:
  const ort::TensorInfo* Input(size_t index) const {
    size_t count = 0;
    Check(api_, api_.ShapeInferContext_GetInputCount(context_, &count));
    ort::TensorInfo* info = nullptr;
    return index < count && Succeeded(api_, api_.ShapeInferContext_GetInputTypeShape(context_, index, &info)) ? info
                                                                                                              : nullptr;
  }

  const ort::Api& api_;
  const ort::ShapeInferContext* context_;
};

// `order`, `inverse` and `offsets`, from output `first` on.
inline void InferPlan(const ShapeContext& node, size_t first, const Size& tokens, const Size& k) {
  int64_t rows = 0;
  const bool known = tokens.value >= 0 && k.value >= 0 && !__builtin_mul_overflow(tokens.value, k.value, &rows);
  node.SetOutput(first, Type::kInt32, {known ? Size{rows} : UnknownSize()});
  node.SetOutput(first + 1, Type::kInt32, {tokens, k});
  node.SetOutput(first + 2, Type::kInt32, {node.AttributeSize("experts", 1)});
}

inline void InferRouter(const ShapeContext& node) {
  const Size tokens = node.InputSize(0, 0, 2), k = node.AttributeSize("k");
  node.SetOutput(0, Type::kFloat32, {tokens, k});
  node.SetOutput(1, Type::kInt32, {tokens, k});
  InferPlan(node, 2, tokens, k);
}

inline void InferDispatch(const ShapeContext& node) {
  InferPlan(node, 0, node.InputSize(0, 0, 2), node.InputSize(0, 1, 2));
}

inline void InferGroupedMatmul(const ShapeContext& node) {
  constexpr size_t kOrder = 3;
  const Size rows = node.InputType(kOrder) == Type::kAny ? node.InputSize(0, 0, 2) : node.InputSize(kOrder, 0, 1);
  node.SetOutput(0, node.InputType(0), {rows, node.AttributeSize("out_features")});
}

inline void InferCombine(const ShapeContext& node) {
  node.SetOutput(0, node.InputType(0), {node.InputSize(1, 0, 2), node.InputSize(0, 1, 2)});
}

inline void InferDenseMatmul(const ShapeContext& node) {
  std::vector<Size> sizes = node.InputSizes(0);
  if (sizes.empty()) return;
  sizes.back() = node.AttributeSize("out_features");
  node.SetOutput(0, node.InputType(0), sizes);
}

inline void InferDenseGather(const ShapeContext& node) {
  std::vector<Size> sizes = node.InputSizes(0);
  if (sizes.empty()) return;
  sizes.push_back(node.AttributeSize("width"));
  node.SetOutput(0, Type::kFloat32, sizes);
}

inline void InferAttention(const ShapeContext& node) {
  constexpr size_t kQuery = 0, kValue = 2, kPastKeys = 3;
  const auto size = [&](size_t input, size_t axis) { return node.InputSize(input, axis, 4); };
  node.SetOutput(0, Type::kFloat32, {size(kQuery, 0), size(kQuery, 1), size(kQuery, 2), size(kValue, 3)});
  for (const size_t past : {kPastKeys, kPastKeys + 1}) {
    node.SetOutput(1 + past - kPastKeys, node.InputType(past),
                   {size(past, 0), size(past, 1), UnknownSize(), size(past, 3)});
  }
}

}  // namespace moe_fuse
