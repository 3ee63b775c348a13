// DenseMatmul: a GroupedMatmul with one expert, to which every row of x goes.
#include "core/level.h"

namespace moe_fuse {
namespace {

class OneExpert final : public Host {
 public:
  explicit OneExpert(Host& host) : host_(host), x_(host.Input(DenseMatmul::kX)) {
    Require(!x_.shape.empty(), "x is missing or a scalar");
    int64_t rows = 1;
    for (size_t axis = 0; axis + 1 < x_.shape.size(); ++axis) {
      Require(!__builtin_mul_overflow(rows, x_.shape[axis], &rows) && rows <= std::numeric_limits<int32_t>::max(),
              "x has too many rows");
    }
    offsets_[1] = static_cast<int32_t>(rows);
  }

  Tensor Input(int index) const override {
    switch (index) {
      case GroupedMatmul::kX:
        return {x_.type, {offsets_[1], x_.shape.back()}, x_.data};
      case GroupedMatmul::kOffsets:
        return {Type::kInt32, {2}, offsets_};
      case GroupedMatmul::kWeights:
        return host_.Input(DenseMatmul::kWeights);
      case GroupedMatmul::kScales:
        return host_.Input(DenseMatmul::kScales);
      default:
        return {};
    }
  }

  void* Output(int index, Type type, const Shape& rows) override {
    Shape shape = x_.shape;
    shape.back() = rows.back();
    return host_.Output(index, type, shape);
  }

  int Threads() const override { return host_.Threads(); }
  void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) override { host_.ParallelFor(count, task); }

 private:
  Host& host_;
  const Tensor x_;
  int32_t offsets_[2] = {};
};

}  // namespace

void DenseMatmul::Run(const Level& level, Host& host) const {
  // As bytes, these inputs would double a language model's error, and they are a small part of its work.
  const bool takes_words = compute == Compute::kInt8 && bits == 8;
  const GroupedMatmul product = {.in_features = in_features,
                                 .out_features = out_features,
                                 .weight_layout = weight_layout,
                                 .bits = bits,
                                 .block_size = block_size,
                                 .compute = takes_words ? Compute::kInt16 : compute};
  OneExpert rows(host);
  product.Run(level, rows);
}

}  // namespace moe_fuse
