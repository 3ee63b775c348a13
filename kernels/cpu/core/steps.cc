#include "core/steps.h"

namespace moe_fuse {
namespace {

Tensor Floats(const Host& host, int index) {
  const Tensor tensor = host.Input(index);
  RequireTensor("an input", tensor, Type::kFloat32, tensor.shape);
  return tensor;
}

// Axes are counted from the last, and those that are missing have one element.
int64_t FromEnd(const Shape& shape, size_t axis) { return axis < shape.size() ? shape[shape.size() - 1 - axis] : 1; }

// The part of an operand that broadcasts to one row of the result.
Operand RowOf(const Tensor& tensor, const Shape& result, int64_t row) {
  int64_t offset = 0, stride = FromEnd(tensor.shape, 0);
  for (size_t axis = 1; axis < tensor.shape.size() && row > 0; ++axis) {
    const int64_t extent = FromEnd(tensor.shape, axis);
    offset += row % extent * stride;
    stride *= extent;
    row /= FromEnd(result, axis);
  }
  return {tensor.As<float>() + offset, FromEnd(tensor.shape, 0) == 1};
}

}  // namespace

void AddOrMultiply(bool multiplies, const Level& level, Host& host) {
  const Tensor a = Floats(host, 0), b = Floats(host, 1);
  Shape shape;
  for (size_t axis = std::max(a.shape.size(), b.shape.size()); axis-- > 0;) {
    const int64_t first = FromEnd(a.shape, axis), second = FromEnd(b.shape, axis);
    Require(first == second || first == 1 || second == 1, "the inputs do not broadcast");
    shape.push_back(first == 1 ? second : first);
  }
  auto* y = static_cast<float*>(host.Output(0, Type::kFloat32, shape));
  const int64_t width = FromEnd(shape, 0);
  ForEachRow(host, width ? Elements(shape) / width : 0, width, [&](int64_t row) {
    level.rows.add_or_multiply(multiplies, RowOf(a, shape, row), RowOf(b, shape, row), width, y + row * width);
  });
}

void RmsNorm(float epsilon, const Level& level, Host& host) {
  const Tensor x = Floats(host, 0);
  auto* y = static_cast<float*>(host.Output(0, Type::kFloat32, x.shape));
  const int64_t width = FromEnd(x.shape, 0);
  ForEachRow(host, width ? Elements(x.shape) / width : 0, width,
             [&](int64_t row) { level.rows.rms_norm(x.As<float>() + row * width, width, epsilon, y + row * width); });
}

Shape Reshaped(const Shape& shape, const Tensor& wanted, bool allows_zero) {
  RequireTensor("shape", wanted, Type::kInt64, {kAnyExtent});
  const auto resolve = [&](int64_t rest) {
    Shape result;
    for (const int64_t extent : std::span(wanted.As<int64_t>(), wanted.shape[0])) {
      const bool copies = extent == 0 && !allows_zero;
      Require(!copies || result.size() < shape.size(), "shape copies an axis that is not there");
      result.push_back(copies ? shape[result.size()] : extent == -1 ? rest : extent);
    }
    return result;
  };
  const Shape result = resolve(Elements(shape) / std::max<int64_t>(1, Elements(resolve(1))));
  Require(Elements(result) == Elements(shape), "shape has another number of elements");
  return result;
}

}  // namespace moe_fuse
