#include "moe_fuse_narrow_matmul_tiling.h"
#include "moe_fuse_products.h"

namespace moe_fuse {
namespace narrow_matmul {

enum Inputs { kX, kCodes, kScales, kOffsets, kBias };
enum Attributes { kOutputType, kBits, kBlockSize, kScaleTerms, kHasZeroPoints };

constexpr int64_t kRepeatLanes = 64;
constexpr int64_t kMostPieceLanes = 4096;   // At 28 bytes of UB each.
constexpr int64_t kMostPieceBlocks = 252;   // Of one instruction, and a whole number of repeats.
constexpr int64_t kTileBytes = 512 * 1024;  // So that the tiles of all cores fit the smallest L2 several times.
constexpr int64_t kCacheLineBytes = 512;

ge::graphStatus Tile(gert::TilingContext* context) {
  const int64_t bits = Attribute(context, kBits);
  const int64_t block = Attribute(context, kBlockSize);
  const int64_t terms = Attribute(context, kScaleTerms);
  const int64_t zeros = Attribute(context, kHasZeroPoints);
  if ((bits != 4 && bits != 8) || (block != 16 && block != 32 && block != 64) || !Within(terms, 1, 3) ||
      !Within(zeros, 0, 1)) {
    return Refuse(context, "bits must be 4 or 8, block_size 16, 32 or 64, and scale_terms from 1 to 3");
  }
  const Product product = ProductOf(context);
  const int64_t padded = RoundUp(product.depth, kRepeatLanes);
  if (!InputIs(context, kCodes, {product.experts, product.columns, padded * bits / 8}) ||
      !InputIs(context, kScales, {product.experts, terms + zeros, product.columns, padded / block})) {
    return Refuse(context, "codes must be [E,N,bytes] and scales [E,planes,N,blocks], for K rounded up to 64");
  }
  const int64_t row_bytes = std::max<int64_t>(product.depth, 1) * FirstInputElementBytes(context);
  const int64_t widest = std::max(kTileBytes / row_bytes / kFractal, int64_t{1}) * kFractal;
  optiling::MoeFuseNarrowMatmulTiling tiling;
  if (TileProduct(context, product, kOffsets, widest, tiling) != ge::GRAPH_SUCCESS) {
    return ge::GRAPH_FAILED;
  }
  const int64_t tile_bytes = RoundUp(TileColumns(context, product, widest) * row_bytes, kCacheLineBytes);
  tiling.set_padded_depth(padded);
  tiling.set_bits(bits);
  tiling.set_block_size(block);
  tiling.set_scale_terms(terms);
  tiling.set_has_zero_points(zeros);
  tiling.set_piece_lanes(std::min(kMostPieceLanes, kMostPieceBlocks * block));
  tiling.set_tile_pitch(tile_bytes / FirstInputElementBytes(context));
  const int64_t cubes = Confine(DivideUp(Strips(product), 2), 1, Chip(context).GetCoreNumAic());
  return Launch(context, tiling, cubes, 2 * cubes * tile_bytes);
}

}  // namespace narrow_matmul
}  // namespace moe_fuse

namespace ops {

class MoeFuseNarrowMatmul : public moe_fuse::Definition {
 public:
  explicit MoeFuseNarrowMatmul(const char* name) : Definition(name, moe_fuse::ProductInputs().size()) {
    Takes("x", moe_fuse::ProductInputs());
    Takes("codes", {ge::DT_INT8});
    Takes("scales", {ge::DT_BF16});
    Takes("offsets", {ge::DT_INT32});
    MayTake("bias", {ge::DT_FLOAT});
    Gives("y", moe_fuse::ProductOutputs());
    HasAttributes({"output_type", "bits", "block_size", "scale_terms", "has_zero_points"});
    Uses(moe_fuse::InferProductShape, moe_fuse::InferTypeFromAttribute, moe_fuse::narrow_matmul::Tile);
  }
};

OP_ADD(MoeFuseNarrowMatmul);

}  // namespace ops
