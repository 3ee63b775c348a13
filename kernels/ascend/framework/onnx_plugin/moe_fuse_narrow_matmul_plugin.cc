#include "moe_fuse_plugin.h"

namespace domi {
MOE_FUSE_REGISTER_PLUGIN("MoeFuseNarrowMatmul");
}  // namespace domi
