#include "core/node.h"

#include <algorithm>
#include <initializer_list>

#include "core/chain.h"

namespace moe_fuse {
namespace {

class AttributeReader {
 public:
  explicit AttributeReader(const FindAttribute& find) : find_(find) {}

  void Read(Router& op) const {
    Read("experts", op.experts);
    Read("k", op.k);
    Read("scoring", op.scoring, {"softmax", "sigmoid", "none"});
    Read("select_on", op.select_on, {"scores", "logits"});
    Read("groups", op.groups);
    Read("kept_groups", op.kept_groups);
    Read("group_top", op.group_top);
    Read("group_mask", op.group_mask, {"exclude", "zero"});
    Read("normalize", op.normalize);
    Read("epsilon", op.epsilon);
    Read("min_sum", op.min_sum);
    Read("scale", op.scale);
  }

  void Read(Dispatch& op) const { Read("experts", op.experts); }

  void Read(GroupedMatmul& op) const {
    Read("in_features", op.in_features);
    Read("out_features", op.out_features);
    Read("k", op.k);
    Read("activation", op.activation, {"none", "relu", "relu2", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh"});
    Read("alpha", op.alpha);
    Read("gated", op.gated);
    Read("gate_max", op.gate_max);
    Read("up_min", op.up_min);
    Read("up_max", op.up_max);
    Read("up_offset", op.up_offset);
    Read("weight_layout", op.weight_layout, {"plain", "panels", "fp8_panels", "mxfp4_panels"});
    Read("bits", op.bits);
    Read("block_size", op.block_size);
    Read("compute", op.compute, {"fp32", "bf16", "int8"});
  }

  void Read(DenseMatmul& op) const {
    Read("in_features", op.in_features);
    Read("out_features", op.out_features);
    Read("weight_layout", op.weight_layout, {"plain", "panels"});
    Read("bits", op.bits);
    Read("block_size", op.block_size);
    Read("compute", op.compute, {"fp32", "bf16", "int8"});
  }

  void Read(DenseGather& op) const {
    Read("rows", op.rows);
    Read("width", op.width);
    Read("bits", op.bits);
    Read("block_size", op.block_size);
  }

  void Read(CachedAttention& op) const {
    Read("scale", op.scale);
    Read("window", op.window);
  }

  void Read(Combine&) const {}

 private:
  template <class T>
  void Read(const char* name, T& value) const {
    const std::optional<Attribute> found = find_(name);
    if (!found) return;
    if (!std::holds_alternative<T>(*found)) throw NodeError(std::string(name) + " has the wrong attribute type");
    value = std::get<T>(*found);
  }

  void Read(const char* name, bool& flag) const {
    int64_t value = flag;
    Read(name, value);
    if (value != 0 && value != 1) throw NodeError(std::string(name) + " is not 0 or 1");
    flag = value;
  }

  // `spellings` follow the order of the enumeration.
  template <class Enum>
  void Read(const char* name, Enum& choice, std::initializer_list<std::string_view> spellings) const {
    std::string text(spellings.begin()[static_cast<int>(choice)]);
    Read(name, text);
    const auto found = std::find(spellings.begin(), spellings.end(), text);
    if (found == spellings.end()) throw NodeError(std::string(name) + " has a value that this version does not know");
    choice = static_cast<Enum>(found - spellings.begin());
  }

  const FindAttribute& find_;
};

template <class Operator>
Node Make(const FindAttribute& find, const Level& level) {
  Operator op;
  AttributeReader(find).Read(op);
  return [op, &level](Host& host) { op.Run(level, host); };
}

}  // namespace

Node MakeNode(std::string_view operator_name, const FindAttribute& find, const Level& level) {
  if (operator_name == "MoERouter") return Make<Router>(find, level);
  if (operator_name == "MoEDispatch") return Make<Dispatch>(find, level);
  if (operator_name == "GroupedMatmul") return Make<GroupedMatmul>(find, level);
  if (operator_name == "DenseMatmul") return Make<DenseMatmul>(find, level);
  if (operator_name == "DenseGather") return Make<DenseGather>(find, level);
  if (operator_name == "CachedAttention") return Make<CachedAttention>(find, level);
  if (operator_name == "Chain") return MakeChain(find, level);
  Require(operator_name == "MoECombine", "there is no such operator");
  return Make<Combine>(find, level);
}

}  // namespace moe_fuse
