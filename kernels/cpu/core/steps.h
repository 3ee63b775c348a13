// The standard operators that a chain runs itself, on float32.
#pragma once

#include "core/level.h"

namespace moe_fuse {

// Of two inputs that broadcast.
void AddOrMultiply(bool multiplies, const Level& level, Host& host);

// x / sqrt(mean(x * x) + epsilon) along the last axis.
void RmsNorm(float epsilon, const Level& level, Host& host);

// What Reshape makes of its second input.
Shape Reshaped(const Shape& shape, const Tensor& wanted, bool allows_zero);

}  // namespace moe_fuse
