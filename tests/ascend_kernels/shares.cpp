// Runs the kernels' own schedule without the emulator's checks, which is fast enough for every number of tokens.
#include "op_kernel/moe_fuse_common.h"

namespace moe_fuse {

// The schedule gets these in place of Ascend C's.
template <typename T>
struct PlainTensor {
  T GetValue(uint64_t index) const { return data[index]; }
  const T* data;
};

inline int64_t core;

}  // namespace moe_fuse

#define GlobalTensor PlainTensor
#define GetBlockIdx() core
#include "op_kernel/moe_fuse_schedule.h"

// For each core: the rows of its strips, and those rounded up to the cube's side.
extern "C" void Shares(const int32_t* offsets, uint32_t experts, uint32_t columns, uint32_t cores, int64_t* loads) {
  using namespace moe_fuse;
  for (core = 0; core < cores; ++core, loads += 2) {
    Panels panels({offsets}, experts, offsets[experts]);
    Schedule schedule(panels, DivideUp(columns, kStripColumns), cores);
    for (Panel panel; panels.Next(panel);) {
      const Range strips = schedule.Take(panel);
      loads[0] += (strips.end - strips.begin) * panel.Height();
      loads[1] += (strips.end - strips.begin) * RoundUp(panel.Height(), kCubeSide);
    }
  }
}
