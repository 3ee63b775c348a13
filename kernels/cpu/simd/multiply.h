// Multiplies a block of rows, strip by strip, by the fastest means that its weights and its height allow.
#pragma once

#include "simd/activations.h"
#include "simd/weights.h"

namespace moe_fuse {
namespace {

// Some rows of a block, by one strip.
struct Patch {
  int64_t expert;
  int strip;
  int64_t first_row;
  int rows;
  StripRow* sums;
};

inline void StartFromBias(const MatmulJob& job, const Patch& patch) {
  StripRow bias = {};
  for (int panel = 0; job.bias && panel < 2; ++panel) {
    const PanelRows rows = RowsOfPanel(job.op, patch.expert, patch.strip, panel);
    for (int i = 0; i < rows.count; ++i) bias.columns[panel * kPanelWidth + i] = job.bias[rows.first + i];
  }
  StripRow* sums = patch.sums;
  for (int row = 0, rows = patch.rows; row < rows; ++row) {
    MOE_FUSE_UNROLL
    for (int i = 0; i < kStripWidth; i += kLanes) Store(Load<Float>(bias.columns + i), sums[row].columns + i);
  }
}

inline void PrefetchOutput(const MatmulJob& job, const Patch& patch) {
  const int64_t width = job.op.gated ? kPanelWidth : kStripWidth, size = SizeOf(job.type);
  for (int row = 0; row < patch.rows; ++row) {
    std::byte* y = job.y + ((patch.first_row + row) * job.op.out_features + patch.strip * width) * size;
    for (int i = 0; i < width * size; i += 64) Prefetch(y + i);
  }
}

inline void ActivateAndStore(const MatmulJob& job, const Patch& patch) {
  const GroupedMatmul op = job.op;  // copies, so that stores cannot alias them
  const Type type = job.type;
  const bool streams = job.streams_output;
  const auto [expert, strip, first_row, rows, sums] = patch;
  const int64_t width = op.gated ? kPanelWidth : kStripWidth, count = Min(width, op.out_features - strip * width);
  std::byte* y = job.y + (first_row * op.out_features + strip * width) * SizeOf(type);
  for (int row = 0; row < rows; ++row, y += op.out_features * SizeOf(type)) {
    for (int i = 0; i < count; i += kLanes) {
      const float* gate = sums[row].columns + i;
      const Float value = op.gated ? ActivateGated(op, Load<Float>(gate), Load<Float>(gate + kPanelWidth))
                                   : Activate(op, Load<Float>(gate));
      if (streams) {
        StoreStreaming(value, y + i * sizeof(float));
      } else {
        StoreFloats(type, value, y + i * SizeOf(type), count - i);
      }
    }
  }
}

// Multiplies one block on one thread, for as long as it has spans left.
template <class Source, int kMaxRows>
class BlockProduct {
 public:
  BlockProduct(const MatmulJob& job, RowBlock& block)
      : job_(job), block_(block), depth_(static_cast<int>(job.op.in_features)), group_size_(Source::GroupSize(job.op)) {
    const size_t row_bytes = kSpanStrips * sizeof(StripRow) + CeilDiv(depth_, kChunk) * sizeof(RowChunk);
    scratch_ = reinterpret_cast<WeightScratch*>(ThreadScratch(sizeof(WeightScratch) + block.rows * row_bytes));
    sums_ = reinterpret_cast<StripRow*>(scratch_ + 1);
    rows_ = reinterpret_cast<RowChunk*>(sums_ + kSpanStrips * block.rows);
  }

  void Run() {
    GatherRows<Dot>(job_, block_, group_size_, rows_);
    const auto take_span = [&] { return block_.next_strip.fetch_add(job_.span_strips, std::memory_order_relaxed); };
    for (int first = take_span(); first < job_.strips; first = take_span()) {
      const int end = Min(first + job_.span_strips, job_.strips);
      if (Source::kInPlace && block_.rows <= kMaxRows) {
        Stream(first, end);
      } else {
        MultiplyTall(first, end);
      }
    }
    if (job_.streams_output) FinishStreaming();
  }

 private:
  using Dot = typename Source::Dot;

  ChunkPlace Place(int strip, int strips, int first) const {
    return {block_.expert, strip, strips, first, Min(kChunk, depth_ - first)};
  }

  // How many of the strips that are left a tile of this height takes.
  static int TakeStrips(int rows, int left) {
    int strips = TileStrips(rows);
    while (strips > left) strips /= 2;
    return strips;
  }

  // A block of one tile reads each weight once, straight from memory.
  void Stream(int strip, int end) {
    // Far enough to hide the latency at a page's start, and near enough to leave the rest to the hardware.
    constexpr int64_t kLeadBytes = 1024;
    const int64_t panel_bytes = job_.weights.panel_bytes, lead = Min(kLeadBytes, panel_bytes);
    for (int strips; strip < end; strip += strips) {
      strips = TakeStrips(block_.rows, end - strip);
      for (int first = 0; first < depth_; first += kChunk) {
        const ChunkPlace place = Place(strip, strips, first);
        WeightChunk chunk = Source::Read(job_, place, place, group_size_, *scratch_);
        // Past the panels' end, it goes on in those of the next tile.
        Lookahead& ahead = chunk.ahead;
        const int64_t leap = (2 * strips - 1) * panel_bytes;
        ahead.leap_from = StripOf(job_, job_.weights, place) + panel_bytes - ahead.step_bytes;
        ahead.leap_to = ahead.leap_from + leap;
        ahead.next += lead;
        if (ahead.next > ahead.leap_from) ahead.next += leap;
        Tile(place, chunk, 0, block_.rows, sums_);
      }
    }
  }

  // A chunk of the rows stays in cache for the whole span, and a chunk of the weights for all the tiles.
  void MultiplyTall(int begin, int end) {
    for (int first = 0; first < depth_; first += kChunk) {
      for (int strip = begin, strips; strip < end; strip += strips) {
        strips = TakeStrips(kMaxRows, end - strip);
        const ChunkPlace place = Place(strip, strips, first);
        const ChunkPlace next = strip + strips < end      ? Place(strip + strips, strips, first)
                                : first + kChunk < depth_ ? Place(begin, strips, first + kChunk)
                                                          : Place(end, strips, 0);
        const WeightChunk chunk = Source::Read(job_, place, next, group_size_, *scratch_);
        MultiplyChunk(place, chunk, sums_ + (strip - begin) * block_.rows);
      }
    }
  }

  // Tiles are of nearly equal height, since a short one is slow. Each fetches its share of the next chunk, so that
  // memory is busy throughout: part of one panel if there are enough tiles, since that takes fewer instructions.
  void MultiplyChunk(const ChunkPlace& place, WeightChunk chunk, StripRow* sums) {
    const int tiles = (block_.rows + kMaxRows - 1) / kMaxRows, panels = 2 * place.strips;
    Lookahead& ahead = chunk.ahead;
    ahead.every_panel = tiles < panels;
    const int turns = ahead.every_panel ? 1 : panels, parts = tiles / turns;
    ahead.step_bytes = (ahead.step_bytes + parts - 1) / parts;
    const std::byte* next = ahead.next;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int height = (block_.rows - row) / (tiles - tile), part = Min(tile / turns, parts - 1);
      ahead.next = next + tile % turns * ahead.panel_bytes + part * ahead.step_bytes * chunk.steps;
      Tile(place, chunk, row, height, sums + row * place.strips);
      row += height;
    }
  }

  // The first chunk starts the sums, and the last one stores the results.
  void Tile(const ChunkPlace& place, const WeightChunk& chunk, int row, int height, StripRow* sums) {
    const int strips = place.strips;
    const auto each_patch = [&](void (*action)(const MatmulJob&, const Patch&)) {
      for (int i = 0; i < strips; ++i) {
        action(job_, {place.expert, place.strip + i, block_.first_row + row, height, sums + i * height});
      }
    };
    const bool last = place.first + place.depth == depth_;
    const RowChunk* rows = rows_ + place.first / kChunk * block_.rows + row;
    if (place.first == 0) each_patch(StartFromBias);
    if (last && !job_.streams_output) each_patch(PrefetchOutput);
    MultiplyRows<Dot, kMaxRows>(chunk, strips, rows, height, sums);
    if (Dot::kZeroPoint && !Dot::kSubtractsZeroPoints && chunk.groups.zero_points.data) {
      CorrectZeroPoints(chunk, Dot::kZeroPoint, strips, rows, height, sums);
    }
    if (last) each_patch(ActivateAndStore);
  }

  const MatmulJob& job_;
  RowBlock& block_;
  const int depth_, group_size_;
  WeightScratch* scratch_;
  StripRow* sums_;
  RowChunk* rows_;
};

template <class Source, int kMaxRows = kTileRows<typename Source::Dot>>
void MultiplyFrom(const MatmulJob& job, RowBlock& block) {
  BlockProduct<Source, kMaxRows>(job, block).Run();
}

template <int kBits>
void MultiplyQuantised(const MatmulJob& job, RowBlock& block) {
  if (!HasRegularBlocks(job.op)) return MultiplyFrom<Dequantised<kBits>>(job, block);
#if defined(MOE_FUSE_X86) || defined(MOE_FUSE_BYTE_DOT)
  if (job.op.compute == Compute::kInt8) {
    return MultiplyFrom<InPlace<std::conditional_t<kBits == 8, Int8Codes, Int4Codes>>>(job, block);
  }
#endif
  // Decoding in registers is repeated for every tile, so it suits a few rows only.
  constexpr int kFewRows = FitsRegisters(4, 1) ? 4 : 2;
  if (block.rows <= 2 * kFewRows) return MultiplyFrom<InPlace<CodesAsFloats<kBits>>, kFewRows>(job, block);
  MultiplyFrom<Dequantised<kBits>>(job, block);
}

inline void MultiplyBfloat16(const MatmulJob& job, RowBlock& block) {
#if defined(MOE_FUSE_BF16_DOT)
  if (job.op.compute == Compute::kBf16) return MultiplyFrom<InPlace<Bfloat16Pairs>>(job, block);
#elif defined(MOE_FUSE_X86)
  // Converting the weights costs as much as it saves on about this many rows.
  constexpr int kBreakEvenRows = 12;
  if (job.op.compute == Compute::kBf16 && block.rows > kBreakEvenRows) return MultiplyFrom<Bfloat16AsWords>(job, block);
#endif
  MultiplyFrom<InPlace<Bfloat16Weights>>(job, block);
}

inline void Multiply(const MatmulJob& job, RowBlock& block) {
  if (job.op.weight_layout == Layout::kPlain) return MultiplyFrom<Transposed>(job, block);
  if (job.op.bits == 8) return MultiplyQuantised<8>(job, block);
  if (job.op.bits == 4) return MultiplyQuantised<4>(job, block);
  if (job.weights.type == Type::kBfloat16) return MultiplyBfloat16(job, block);
  if (job.weights.type == Type::kFloat16) return MultiplyFrom<InPlace<Float16Weights>>(job, block);
  MultiplyFrom<InPlace<Float32Weights>>(job, block);
}

}  // namespace
}  // namespace moe_fuse
