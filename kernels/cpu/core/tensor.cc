#include "core/tensor.h"

#include <algorithm>

namespace moe_fuse {
namespace {

std::string Describe(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) {
    text += text.empty() ? "" : ",";
    text += extent == kAnyExtent ? "?" : std::to_string(extent);
  }
  return "[" + text + "]";
}

[[noreturn]] void Refuse(const char* name, const std::string& problem) { throw NodeError(name + (" " + problem)); }

}  // namespace

int64_t Elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    Require(extent >= 0 && !__builtin_mul_overflow(count, extent, &count) && count >> 56 == 0, "a shape is too large");
  }
  return count;
}

void RequireExtent(const char* name, int64_t value, int64_t most) {
  if (value < 1 || value > most) Refuse(name, "is " + std::to_string(value) + ", not 1 to " + std::to_string(most));
}

void RequireTensor(const char* name, const Tensor& tensor, Type type, const Shape& shape) {
  if (!tensor) Refuse(name, "is missing");
  if (tensor.type != type) Refuse(name, "has the wrong element type");
  const auto matches = [](int64_t wanted, int64_t extent) { return wanted == kAnyExtent || wanted == extent; };
  if (!std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end(), matches)) {
    Refuse(name, "has shape " + Describe(tensor.shape) + ", not " + Describe(shape));
  }
}

void RequireFloatTensor(const char* name, const Tensor& tensor, const Shape& shape) {
  const bool narrow = tensor.type == Type::kFloat16 || tensor.type == Type::kBfloat16;
  RequireTensor(name, tensor, narrow ? tensor.type : Type::kFloat32, shape);
}

void RequireIndices(const char* name, const Tensor& tensor, int64_t end) {
  for (int64_t i = 0, count = Elements(tensor.shape); i < count; ++i) {
    const int32_t index = tensor.As<int32_t>()[i];
    if (index < 0 || index >= end) {
      Refuse(name, "holds " + std::to_string(index) + ", outside 0 to " + std::to_string(end - 1));
    }
  }
}

}  // namespace moe_fuse
