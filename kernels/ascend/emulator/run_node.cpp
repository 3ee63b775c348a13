// Takes one ONNX node the way that ATC and the runtime would: plugin, definition, inference, tiling, launch.
#include <cstdio>
#include <numeric>

#include "register/op_def_registry.h"
#include "register/register.h"
#include "variants.h"

namespace emulator {

// The structs and the entry point are mirrored in moe_fuse/ascend/emulation/emulator.py.
struct Tensor {
  const void* data;
  const int64_t* sizes;
  int32_t rank;
  int32_t type;  // ONNX's number.
};

struct Request {
  const char* origin;      // domain::version::type
  const char* attributes;  // The parser's JSON, or null for a node without attributes.
  const Tensor* inputs;
  size_t input_count;
  Chip chip;
  void* (*allocate)(const Tensor* output);  // Called for each output in turn; null means no memory.
  void (*report)(const Counts* core);       // Called for each core in turn.
};

namespace {

size_t ElementBytes(const gert::TensorDescription& tensor) {
  if (tensor.type == ge::DT_INT8) {
    return 1;
  }
  return tensor.type == ge::DT_FLOAT16 || tensor.type == ge::DT_BF16 ? 2 : 4;
}

size_t Bytes(const gert::TensorDescription& tensor) {
  const std::vector<int64_t>& sizes = tensor.shape.sizes;
  return std::accumulate(sizes.begin(), sizes.end(), ElementBytes(tensor), std::multiplies<size_t>());
}

const Plugin& FindPlugin(const std::string& origin) {
  for (const Plugin& plugin : plugins) {
    for (const ge::AscendString& known : plugin.origins) {
      if (known.GetString() == origin) {
        return plugin;
      }
    }
  }
  throw Fault("no plugin is registered for " + origin);
}

gert::Node Parse(const Request& request) {
  const Plugin& plugin = FindPlugin(request.origin);
  ge::Operator source, parsed;
  if (request.attributes != nullptr) {
    source.texts["attribute"] = request.attributes;
  }
  Require(plugin.parse(source, parsed) == domi::SUCCESS, "the plugin refuses the attributes");

  const ops::OpDef& definition = definitions.at(plugin.type);
  gert::Node node = {plugin.type, {}, {}, std::vector<gert::TensorDescription>(definition.outputs.size())};
  for (const ops::OpAttrDef& attribute : definition.attributes) {
    Require(parsed.integers.count(attribute.name), "a required attribute is missing");
    node.attributes.push_back(parsed.integers[attribute.name]);
  }
  Require(parsed.integers.size() == node.attributes.size(), "an attribute is not in the operator's definition");

  const size_t fewest = std::count_if(definition.inputs.begin(), definition.inputs.end(),
                                      [](const ops::OpParamDef& input) { return input.presence == ops::REQUIRED; });
  Require(request.input_count >= fewest && request.input_count <= definition.inputs.size(),
          "the number of inputs is wrong");
  for (const Tensor* input = request.inputs; input < request.inputs + request.input_count; ++input) {
    gert::TensorDescription& description = node.inputs.emplace_back();
    description.shape.sizes.assign(input->sizes, input->sizes + input->rank);
    description.type = static_cast<ge::DataType>(input->type);
  }
  return node;
}

bool HasVariant(const ops::OpDef& definition, const gert::Node& node) {
  for (size_t variant = 0; variant < definition.inputs[0].types.size(); ++variant) {
    const auto fits = [variant](const gert::TensorDescription& tensor, const ops::OpParamDef& parameter) {
      return tensor.type == parameter.types.at(variant);
    };
    if (std::equal(node.inputs.begin(), node.inputs.end(), definition.inputs.begin(), fits) &&
        std::equal(node.outputs.begin(), node.outputs.end(), definition.outputs.begin(), fits)) {
      return true;
    }
  }
  return false;
}

void Infer(const ops::OpDef& definition, gert::Node& node) {
  gert::InferDataTypeContext types(node);
  Require(definition.infer_types(&types) == ge::GRAPH_SUCCESS && HasVariant(definition, node),
          "the operator is not defined for these types");
  gert::InferShapeContext shapes(node);
  Require(definition.infer_shapes(&shapes) == ge::GRAPH_SUCCESS, "shape inference refuses the node");
}

void* Allocate(const Request& request, const gert::TensorDescription& output) {
  const Tensor tensor = {nullptr, output.shape.sizes.data(), static_cast<int32_t>(output.shape.GetDimNum()),
                         output.type};
  void* data = request.allocate(&tensor);
  Require(data != nullptr, "there is no memory for an output");
  return data;
}

void RunNode(const Request& request) {
  gert::Node node = Parse(request);
  const ops::OpDef& definition = definitions.at(node.type);
  Infer(definition, node);
  gert::TilingContext tiling(node, request.chip);
  Require(definition.core.tile(&tiling) == ge::GRAPH_SUCCESS, "tiling refuses the node's shapes or attributes");
  Require(tiling.workspace_bytes >= Chip::kSystemWorkspaceBytes, "the workspace lacks the system's part");

  Launch launch(request.chip, tiling.blocks, tiling.all_at_once);
  std::vector<uint8_t*> arguments(definition.inputs.size());
  for (size_t index = 0; index < node.inputs.size(); ++index) {
    arguments[index] = launch.AddInput(request.inputs[index].data, Bytes(node.inputs[index]));
  }
  for (const gert::TensorDescription& output : node.outputs) {
    arguments.push_back(launch.AddOutput(Allocate(request, output), Bytes(output), ElementBytes(output)));
  }
  arguments.push_back(launch.AddWorkspace(tiling.workspace_bytes - Chip::kSystemWorkspaceBytes));
  arguments.push_back(static_cast<uint8_t*>(tiling.GetRawTilingData()->GetData()));

  const Entry& entry = entries.at({node.type, node.inputs[0].type, node.outputs[0].type});
  for (const Counts& core : launch.Run([&] { entry(arguments); })) {
    request.report(&core);
  }
}

}  // namespace
}  // namespace emulator

// Returns whether the node ran. If not, `problem` says why.
extern "C" __attribute__((visibility("default"))) bool MoeFuseEmulate(const emulator::Request* request, char* problem,
                                                                      size_t capacity) {
  try {
    emulator::RunNode(*request);
    return true;
  } catch (const std::exception& error) {
    std::snprintf(problem, capacity, "%s", error.what());
    return false;
  }
}
