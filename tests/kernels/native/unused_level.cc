// Stands in for a level that a build of the driver leaves out.
#include "core/level.h"

namespace moe_fuse {
namespace {
const RowKernels none = {};
}
extern const Level MOE_FUSE_LEVEL = {LEVEL_NAME, {}, none};
}  // namespace moe_fuse
