// Multiplies a block of rows, span by span.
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
    const bool streams = Source::kInPlace && block_.rows <= kMaxRows && WidestTile(block_.rows) > 1;
    for (int end = 0; end < job_.strips;) {
      // A long span keeps a stream going, and the last ones are short, so that the threads finish together.
      const int left = job_.strips - block_.next_strip.load(std::memory_order_relaxed);
      const int span = job_.span_strips * (streams ? Max(1, left / (2 * job_.threads * job_.span_strips)) : 1);
      const int first = block_.next_strip.fetch_add(span, std::memory_order_relaxed);
      if (first >= job_.strips) break;
      end = Min(first + span, job_.strips);
      if (streams) {
        if constexpr (Source::kInPlace) Stream(first, end);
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

  // The whole block is one wide tile.
  void Stream(int strip, int end) {
    for (int strips; strip < end; strip += strips) {
      strips = TakeStrips(block_.rows, end - strip);
      const ChunkPlace place = {block_.expert, strip, strips, 0, depth_};
      RunTile(place, Source::Stream(job_, place, group_size_), 0, block_.rows, sums_);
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
      CorrectZeroPoints(chunk, kChunk / Dot::kDepth, Dot::kZeroPoint, strips, rows, height, sums);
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

}  // namespace
}  // namespace moe_fuse
