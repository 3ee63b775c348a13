// Maps the nodes of `--kernels cann`, and those of the fused layers, to CANN's built-in operators. It is host code,
// and no kernel is compiled.
//
// Operators are made by name and wired by name, since their headers and their lists of inputs change between releases.
#include <cstring>

#include "../onnx_plugin/moe_fuse_plugin.h"
#include "graph/graph.h"
#include "graph/operator_factory.h"

namespace moe_fuse {
namespace {

// The subgraph that takes a node's place. Its inputs are the node's, in the order in which they are asked for.
class Expansion {
 public:
  Expansion(const ge::Operator& node, const char* type) : node_(node), op(Create("op", type)) {}

  int64_t Attribute(const char* name) const {
    int64_t value = 0;
    node_.GetAttr(name, value);
    return value;
  }

  float FloatAttribute(const std::string& name) const {
    const uint32_t bits = static_cast<uint32_t>(Attribute((name + "_bits").c_str()));
    float value = 0;
    std::memcpy(&value, &bits, sizeof(value));
    return value;
  }

  ge::Operator Next(const char* input) {
    ge::Operator data = Create(input, "Data");
    data.SetAttr("index", static_cast<int64_t>(inputs_.size()));
    inputs_.push_back(data);
    return data;
  }

  void Take(const char* input) { op.SetInput(input, Next(input), uint32_t{0}); }

  void TakeBeforeLists(const char* input) {
    Take(input);
    ++lists_;
  }

  void TakeList(const std::string& list) {
    op.DynamicInputRegisterByIndex(list.c_str(), 1, lists_++);
    Take((list + "0").c_str());
  }

  // A list that is not used holds one tensor without elements.
  void SkipList(const std::string& list, ge::DataType type) {
    op.DynamicInputRegisterByIndex(list.c_str(), 1, lists_++);
    ge::Operator empty = Create(list, "Const");
    empty.SetAttr("value", ge::Tensor(ge::TensorDesc(ge::Shape(std::vector<int64_t>{0}), ge::FORMAT_ND, type)));
    op.SetInput((list + "0").c_str(), empty, uint32_t{0});
  }

  domi::Status Finish(ge::Graph& graph, const std::vector<size_t>& outputs) {
    if (op.IsEmpty()) {  // This CANN lacks the operator.
      return domi::FAILED;
    }
    graph.SetInputs(inputs_).SetOutputs(std::vector<std::pair<ge::Operator, std::vector<size_t>>>{{op, outputs}});
    return domi::SUCCESS;
  }

 private:
  ge::Operator Create(const std::string& part, const char* type) const {
    ge::AscendString name;
    node_.GetName(name);
    return ge::OperatorFactory::CreateOperator((name.GetString() + ("/" + part)).c_str(), type);
  }

  const ge::Operator& node_;
  std::vector<ge::Operator> inputs_;
  size_t lists_ = 0;  // Where the next list goes among the operator's inputs.

 public:
  ge::Operator op;
};

domi::Status Gating(const ge::Operator& node, ge::Graph& graph) {
  Expansion gating(node, "MoeGatingTopKSoftmaxV2");
  gating.Take("x");
  gating.op.SetAttr("k", gating.Attribute("k"));
  gating.op.SetAttr("renorm", gating.Attribute("normalize"));
  return gating.Finish(graph, {0, 1});
}

domi::Status Routing(const ge::Operator& node, ge::Graph& graph) {
  constexpr int64_t kRunningEnds = 1;  // By the kernel's source. The header's comment has it the other way round.
  Expansion routing(node, "MoeInitRoutingV2");
  routing.Take("x");
  routing.Take("expert_idx");
  routing.op.SetAttr("expert_num", routing.Attribute("experts"));
  routing.op.SetAttr("expert_tokens_count_or_cumsum_flag", kRunningEnds);
  return routing.Finish(graph, {0, 1, 2});
}

domi::Status GroupedMatmul(const ge::Operator& node, ge::Graph& graph) {
  constexpr int64_t kOneOutput = 3, kSplitRows = 0, kRunningEnds = 0, kOnnxHalf = 10;
  Expansion product(node, "GroupedMatmul");
  product.TakeList("x");
  product.TakeList("weight");
  const ge::Operator ends = product.Next("group_list");
  if (product.Attribute("has_bias")) {
    product.TakeList("bias");
  } else {
    product.SkipList("bias", product.Attribute("output_type") == kOnnxHalf ? ge::DT_FLOAT16 : ge::DT_FLOAT);
  }
  product.SkipList("scale", ge::DT_UINT64);
  product.SkipList("offset", ge::DT_FLOAT);
  product.SkipList("antiquant_scale", ge::DT_FLOAT16);
  product.SkipList("antiquant_offset", ge::DT_FLOAT16);
  product.op.SetInput("group_list", ends, uint32_t{0});  // Only now, since each list moves it along.
  product.op.DynamicOutputRegister("y", 1);
  product.op.SetAttr("split_item", kOneOutput);
  product.op.SetAttr("group_type", kSplitRows);
  product.op.SetAttr("group_list_type", kRunningEnds);
  return product.Finish(graph, {0});
}

domi::Status SwiGlu(const ge::Operator& node, ge::Graph& graph) {
  Expansion activation(node, "SwiGlu");
  activation.Take("x");
  return activation.Finish(graph, {0});
}

domi::Status Combine(const ge::Operator& node, ge::Graph& graph) {
  constexpr int64_t kDroplessByToken = 2;
  Expansion combine(node, "MoeFinalizeRoutingV2");
  combine.Take("expanded_x");
  combine.Take("expanded_row_idx");
  combine.Take("scales");
  combine.op.SetAttr("drop_pad_mode", kDroplessByToken);
  return combine.Finish(graph, {0});
}

domi::Status RmsNorm(const ge::Operator& node, ge::Graph& graph) {
  Expansion norm(node, "RmsNorm");
  norm.Take("x");
  norm.Take("gamma");
  norm.op.SetAttr("epsilon", norm.FloatAttribute("epsilon"));
  return norm.Finish(graph, {0});
}

domi::Status Rotary(const ge::Operator& node, ge::Graph& graph) {
  Expansion rotary(node, "RotaryPositionEmbedding");
  rotary.Take("x");
  rotary.Take("cos");
  rotary.Take("sin");
  rotary.op.SetAttr("mode", rotary.Attribute("interleaved"));
  return rotary.Finish(graph, {0});
}

// This operator picks the kernel for a prompt or for one token itself, so one graph serves both.
domi::Status Attention(const ge::Operator& node, ge::Graph& graph) {
  constexpr int64_t kWholeMask = 0, kFloat32Softmax = 0, kNoBand = INT32_MAX;
  Expansion attention(node, "FusedInferAttentionScore");
  attention.TakeBeforeLists("query");
  attention.TakeList("key");
  attention.TakeList("value");
  if (attention.Attribute("has_mask")) {
    attention.Take("atten_mask");
  }
  attention.op.SetAttr("num_heads", attention.Attribute("heads"));
  attention.op.SetAttr("num_key_value_heads", attention.Attribute("key_heads"));
  attention.op.SetAttr("scale", attention.FloatAttribute("scale"));
  attention.op.SetAttr("input_layout", "BNSD");
  attention.op.SetAttr("sparse_mode", kWholeMask);
  attention.op.SetAttr("pre_tokens", kNoBand);
  attention.op.SetAttr("next_tokens", kNoBand);
  attention.op.SetAttr("inner_precise", kFloat32Softmax);
  return attention.Finish(graph, {0});
}

std::string Origin(const char* name) { return std::string("moe_fuse.ascend::2::MoeFuseCann") + name; }

// `original_type` is how the parser finds the expansion again.
domi::ParseParamByOpFunc Reader(const char* name, uint32_t inputs, uint32_t outputs) {
  return [=](const ge::Operator& node, ge::Operator& call) {
    const domi::Status status = CopyAttributes(node, call);
    int64_t has_bias = 0, has_mask = 0;
    call.GetAttr("has_bias", has_bias);
    call.GetAttr("has_mask", has_mask);
    call.DynamicInputRegister("x", inputs + static_cast<uint32_t>(has_bias + has_mask));
    call.DynamicOutputRegister("y", outputs);
    call.SetAttr("original_type", Origin(name).c_str());
    return status;
  };
}

}  // namespace
}  // namespace moe_fuse

#define MOE_FUSE_EXPAND(name, inputs, outputs)                           \
  REGISTER_CUSTOM_OP("PartitionedCall")                                  \
      .FrameworkType(domi::ONNX)                                         \
      .OriginOpType(moe_fuse::Origin(#name).c_str())                     \
      .ParseParamsByOperatorFn(moe_fuse::Reader(#name, inputs, outputs)) \
      .ParseOpToGraphFn(moe_fuse::name)                                  \
      .ImplyType(domi::ImplyType::TVM)

namespace domi {
MOE_FUSE_EXPAND(Gating, 1, 2);
MOE_FUSE_EXPAND(Routing, 2, 3);
MOE_FUSE_EXPAND(GroupedMatmul, 3, 1);
MOE_FUSE_EXPAND(SwiGlu, 1, 1);
MOE_FUSE_EXPAND(Combine, 3, 1);
MOE_FUSE_EXPAND(RmsNorm, 2, 1);
MOE_FUSE_EXPAND(Rotary, 3, 1);
MOE_FUSE_EXPAND(Attention, 3, 1);
}  // namespace domi
