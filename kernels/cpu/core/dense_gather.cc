// DenseGather: rows of a table that is stored in panels. It reads little, so it has no SIMD code.
#include <algorithm>
#include <cstring>

#include "core/level.h"

namespace moe_fuse {
namespace {

// Copies one output's lanes out of its panel, and so puts its elements in a row.
std::vector<std::byte> Lanes(const Tensor& panels, int64_t row) {
  const int64_t steps = panels.shape[2], lane_bytes = panels.shape[4] * SizeOf(panels.type);
  const std::byte* from =
      panels.As<std::byte>() + (row / kPanelWidth * steps * kPanelWidth + row % kPanelWidth) * lane_bytes;
  std::vector<std::byte> lanes(steps * lane_bytes);
  for (int64_t step = 0; step < steps; ++step)
    std::memcpy(&lanes[step * lane_bytes], from + step * kPanelWidth * lane_bytes, lane_bytes);
  return lanes;
}

void Dequantise(const DenseGather& op, const std::vector<std::byte>& codes, const std::vector<float>& scales,
                float* y) {
  for (int64_t i = 0; i < op.width; ++i) {
    const std::byte code = op.bits == 8 ? codes[i] : codes[i / 8 * 4 + i % 4] >> (i & 4) & std::byte{15};
    y[i] = static_cast<float>(std::to_integer<int>(code) - (1 << (op.bits - 1))) * scales[i / op.block_size];
  }
}

}  // namespace

void DenseGather::Run(const Level& level, Host& host) const {
  RequireExtent("rows", rows);
  RequireExtent("width", width);
  const Tensor ids = host.Input(kIds), weights = host.Input(kWeights), scales = host.Input(kScales);
  RequireTensor("ids", ids, Type::kInt64, ids.shape);
  RequirePanels({1, CeilDiv(rows, kStripWidth), width, bits, block_size}, weights, scales, {});
  Shape shape = ids.shape;
  const int64_t count = Elements(shape);
  const int64_t* id = ids.As<int64_t>();
  Require(std::all_of(id, id + count, [&](int64_t row) { return row >= -rows && row < rows; }),
          "an id lies outside the table");
  shape.push_back(width);
  float* y = static_cast<float*>(host.Output(0, Type::kFloat32, shape));
  host.ParallelFor(count, [&](int64_t token) {
    const int64_t row = (id[token] + rows) % rows;
    if (!bits) return level.rows.widen(weights.type, Lanes(weights, row).data(), width, y + token * width);
    std::vector<float> factors(scales.shape[2]);
    level.rows.widen(scales.type, Lanes(scales, row).data(), scales.shape[2], factors.data());
    Dequantise(*this, Lanes(weights, row), factors, y + token * width);
  });
}

}  // namespace moe_fuse
