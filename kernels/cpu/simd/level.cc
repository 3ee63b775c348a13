// One level's entry points. CMakeLists.txt compiles this file once for each, naming it in MOE_FUSE_LEVEL and its
// RowKernels in MOE_FUSE_ROWS. A level that only adds dot products to another names that in MOE_FUSE_BASE.
#include "core/level.h"

#include "simd/multiply.h"
#if !defined(MOE_FUSE_BASE)
#include "simd/attend_block.h"
#include "simd/attend_segment.h"
#include "simd/steps.h"
#endif

#define MOE_FUSE_QUOTE(name) #name
#define MOE_FUSE_NAME(name) MOE_FUSE_QUOTE(name)

namespace moe_fuse {

extern const RowKernels MOE_FUSE_ROWS;
#if !defined(MOE_FUSE_BASE)
const RowKernels MOE_FUSE_ROWS = {Widen,       CombineToken, AddOrMultiplyRow, RmsNormRow,
                                  ExtendCache, kQueryBlock,  AttendBlock,      AttendSegment};
#endif

// No code may run to initialise it, since the CPU may lack this file's instructions.
extern constinit const Level MOE_FUSE_LEVEL = {MOE_FUSE_NAME(MOE_FUSE_LEVEL), Multiply, MOE_FUSE_ROWS};

}  // namespace moe_fuse
