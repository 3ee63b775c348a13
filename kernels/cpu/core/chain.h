// Chain: many nodes as one. Streaming a token's weights pushes onnxruntime's own code and data out of the caches, so
// each node that it runs costs microseconds. moe_fuse/for_cpu/chains.py writes the attributes.
#pragma once

#include "core/node.h"

namespace moe_fuse {

// It has `input_count`, `output_count` and `steps`. Step i has `i.op`, its operator's attributes behind the same
// prefix, and in `i.inputs` and `i.outputs` the numbers of its values: -1 for none, then the chain's inputs, its
// outputs, and slots that steps pass values through. CachedAttention names its caches as its outputs too, and so writes
// into them.
Node MakeChain(const FindAttribute& find, const Level& level);

}  // namespace moe_fuse
