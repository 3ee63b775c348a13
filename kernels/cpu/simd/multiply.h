// Multiplies a block of rows, span by span, by the fastest means that its weights and its height allow.
#pragma once

#include "simd/patches.h"

namespace moe_fuse {
namespace {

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
      if (Source::kInPlace && block_.rows <= kMaxRows && WidestTile(block_.rows) > 1) {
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

  // A block of one wide tile reads each weight once, straight from memory.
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
        RunTile(place, chunk, 0, block_.rows, sums_);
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
    const bool heavy = ahead.step_bytes == 64;  // a line for each step is more than one stream can bring
    ahead.every_panel = tiles < (heavy ? 2 * panels : panels);
    const int turns = ahead.every_panel ? 1 : panels, parts = tiles / turns;
    constexpr int kPasses = WidestTile(kMaxRows) == 1 ? 2 : 1;  // of a tile, over its strips
    ahead.step_bytes = CeilDiv(ahead.step_bytes, parts * kPasses);
    const std::byte* next = ahead.next;
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int height = (block_.rows - row) / (tiles - tile), part = Min(tile / turns, parts - 1);
      ahead.next = next + tile % turns * ahead.panel_bytes + part * kPasses * ahead.step_bytes * chunk.steps;
      RunTile(place, chunk, row, height, sums + row * place.strips);
      row += height;
    }
  }

  // The first chunk starts the sums, and the last one stores the results.
  void RunTile(const ChunkPlace& place, const WeightChunk& chunk, int row, int height, StripRow* sums) {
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
    if (Dot::kZeroPoint && chunk.groups.zero_points.data) {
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

template <class Source, int kMaxRows = TileRows<typename Source::Dot>()>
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
  constexpr int kBreakEvenRows = 13;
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
