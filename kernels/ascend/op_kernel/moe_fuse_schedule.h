// Decides, on each core and from the offsets alone, which part of a grouped product that core computes.
//
// An expert's rows are cut into panels, and a panel into strips of 16 columns. A low panel takes as long as its weights
// take to arrive and a high one as long as its arithmetic, so no single cost is right for both. Panels of like height
// therefore form a class, and every core gets an equal, contiguous share of every class. A busy expert spreads over
// many cores, light ones share a core, and no core's cost is more than a strip per class from the mean.
#pragma once

#include "moe_fuse_common.h"

namespace moe_fuse {

constexpr uint32_t kCubeSide = 16;
constexpr uint32_t kStripColumns = kCubeSide;

struct Panel {
  uint32_t expert;
  Range rows;

  __aicore__ inline uint32_t Height() const { return rows.end - rows.begin; }
};

// Walks the panels in order. Offsets that do not rise from 0 to the row count are read as the nearest that do.
class Panels {
 public:
  // Enough rows to hide the weights' trip from memory, few enough to stay in L2 while the strips pass.
  static constexpr uint32_t kMaxHeight = 512;

  __aicore__ inline Panels(const GlobalTensor<int32_t>& offsets, uint32_t experts, uint32_t rows)
      : offsets_(offsets), experts_(experts), rows_(rows) {}

  __aicore__ inline bool Next(Panel& panel) {
    if (row_ == rows_) {
      return false;
    }
    while (row_ == expert_end_) {
      ++experts_read_;
      expert_end_ = experts_read_ == experts_ ? rows_ : Confine(offsets_.GetValue(experts_read_), row_, rows_);
    }
    panel = {experts_read_ - 1, {row_, Smaller(row_ + kMaxHeight, expert_end_)}};
    row_ = panel.rows.end;
    return true;
  }

 private:
  GlobalTensor<int32_t> offsets_;
  uint32_t experts_;
  uint32_t rows_;
  uint32_t experts_read_ = 0;
  uint32_t expert_end_ = 0;
  uint32_t row_ = 0;
};

class Schedule {
 public:
  __aicore__ inline Schedule(Panels panels, uint32_t strips, int64_t cores) : strips_(strips) {
    int64_t costs[kClasses] = {};
    for (Panel panel; panels.Next(panel);) {
      costs[ClassOf(panel)] += Cost(panel);
    }
    for (uint32_t index = 0; index < kClasses; ++index) {
      shares_[index] = {costs[index] * GetBlockIdx() / cores, costs[index] * (GetBlockIdx() + 1) / cores};
    }
  }

  // This core's strips of a panel. To be called for every panel, in order.
  __aicore__ inline Range Take(const Panel& panel) {
    Share& share = shares_[ClassOf(panel)];
    const Range own = {StripsBefore(share.begin, panel), StripsBefore(share.end, panel)};
    share.begin -= Cost(panel);
    share.end -= Cost(panel);
    return own;
  }

 private:
  static constexpr uint32_t kClasses = 20;

  // Costs, counted from the start of the class's next panel.
  struct Share {
    int64_t begin;
    int64_t end;
  };

  // Two for each doubling: heights 1, 2, 3, 4, 5 to 6, 7 to 8, 9 to 12, and so on.
  __aicore__ inline uint32_t ClassOf(const Panel& panel) const {
    const uint32_t doublings = 63 - ScalarCountLeadingZero(2 * panel.Height() - 1);
    return 2 * doublings + (doublings < 2 ? 0 : (panel.Height() - 1) >> (doublings - 2) & 1);
  }

  // The cube works on 16 rows at a time. Counting a strip's rows both so and as they are keeps both totals even.
  __aicore__ inline uint32_t StripCost(const Panel& panel) const {
    return 2 * panel.Height() + RoundUp(panel.Height(), kCubeSide);
  }

  __aicore__ inline uint32_t Cost(const Panel& panel) const { return StripCost(panel) * strips_; }

  __aicore__ inline uint32_t StripsBefore(int64_t cost, const Panel& panel) const {
    return DivideUp(Confine(cost, 0, Cost(panel)), StripCost(panel));
  }

  uint32_t strips_;
  Share shares_[kClasses];
};

}  // namespace moe_fuse
