// Turns a node's operator name and attributes into something to run.
#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "core/level.h"

namespace moe_fuse {

using Attribute = std::variant<int64_t, float, std::string>;
using FindAttribute = std::function<std::optional<Attribute>(const char* name)>;

using Node = std::function<void(Host&)>;

// An attribute that is absent keeps its default. Throws NodeError for one that makes no sense.
Node MakeNode(std::string_view operator_name, const FindAttribute& find, const Level& level);

}  // namespace moe_fuse
