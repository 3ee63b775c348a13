// The emulator's stand-in for Ascend C: the calls that our kernels use, run on the host and checked as they run.
#pragma once

#include "api/arithmetic.h"
#include "api/copies.h"
#include "api/queues.h"
#include "api/repeats.h"
#include "api/selection.h"

#define __aicore__
#define __global__
#define __gm__
#define GM_ADDR [[maybe_unused]] uint8_t*

#define KERNEL_TASK_TYPE_DEFAULT(type) emulator::ThisCore().SetType(type)
#define ASCEND_IS_AIV (!emulator::ThisCore().IsCube())

// The build defines TILING_TYPE beside the DTYPE_ macros.
#define GET_TILING_DATA(name, address) const TILING_TYPE name = *reinterpret_cast<const TILING_TYPE*>(address)
