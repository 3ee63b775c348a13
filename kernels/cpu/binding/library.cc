// The library's entry points: registers the operators with onnxruntime.
#include <cstdio>

#include "binding/session_host.h"
#include "binding/shapes.h"
#include "core/node.h"

namespace moe_fuse {
namespace {

constexpr const char* kDomain = "moe_fuse";
constexpr const char* kRegisteredKey = "moe_fuse.registered";
constexpr int kOldestVersion = 1, kNewestVersion = 2;
constexpr std::pair kFirstToPeek = {1, 24};
// Older releases crash when they infer the shapes of a node that leaves out an optional input.
constexpr std::pair kFirstToInferShapes = {1, 24};

// Exceptions end here, as onnxruntime errors.
template <class Action>
ort::Status* Guarded(const ort::Api& api, const char* subject, Action action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::kInvalidArgument, (subject + (": " + std::string(error.what()))).c_str());
  }
}

struct Kernel {
  const ort::Api api;
  const char* name;
  Node run;
};

// onnxruntime has no call that tells an attribute's type, or whether it is there, so each type is tried.
std::optional<Attribute> ReadAttribute(const ort::Api& api, const ort::KernelInfo* node, const char* name) {
  if (int64_t integer; Succeeded(api, api.KernelInfoGetAttribute_int64(node, name, &integer))) return integer;
  if (float real; Succeeded(api, api.KernelInfoGetAttribute_float(node, name, &real))) return real;
  size_t size = 0;
  if (!Succeeded(api, api.KernelInfoGetAttribute_string(node, name, nullptr, &size))) return std::nullopt;
  std::string text(size - 1, '\0');  // the size counts the terminator
  Check(api, api.KernelInfoGetAttribute_string(node, name, text.data(), &size));
  return text;
}

struct Signature {
  const char* name;
  std::vector<Type> inputs;
  size_t required_inputs;
  std::vector<Type> outputs;
  void (*infer_shapes)(const ShapeContext&) = nullptr;
  // Nodes that need different function bodies are named GroupedMatmul, GroupedMatmul_2 and so on. Each name adds to the
  // time that it takes to open a session. `Operator.names` in operators/definitions.py is the same number.
  int names = 8;
  bool is_variadic = false;  // it has any number of its one input, and of its one output
};

// onnxruntime infers an output's type by finding the signature that the inputs match, so each type has its own.
std::vector<Signature> Signatures() {
  constexpr Type kFloat = Type::kFloat32, kInt = Type::kInt32, kAny = Type::kAny;
  std::vector<Signature> all = {{"MoEDispatch", {kInt}, 1, {kInt, kInt, kInt}, InferDispatch}};
  for (const Type x : {Type::kFloat32, Type::kFloat16, Type::kBfloat16}) {
    all.push_back({"MoERouter", {x, kFloat, kFloat}, 1, {kFloat, kInt, kInt, kInt, kInt}, InferRouter});
    all.push_back(
        {"GroupedMatmul", {x, kAny, kInt, kInt, kFloat, kFloat, kAny, Type::kUint8}, 3, {x}, InferGroupedMatmul, 64});
    all.push_back({"MoECombine", {x, kInt, kFloat}, 2, {x}, InferCombine});
    all.push_back({"DenseMatmul", {x, kAny, kAny}, 2, {x}, InferDenseMatmul, 32});
  }
  all.push_back({"DenseGather", {Type::kInt64, kAny, kAny}, 2, {kFloat}, InferDenseGather});
  all.push_back({"Chain", {kAny}, 1, {kFloat}, nullptr, 1, true});
  for (const Type cache : {kFloat, Type::kFloat16}) {
    const std::vector inputs = {kFloat, kFloat, kFloat, cache, cache, Type::kBool, kFloat, kFloat, kFloat};
    all.push_back({"CachedAttention", inputs, 6, {kFloat, cache, cache}, InferAttention});
  }
  return all;
}

struct Registration : ort::CustomOp {
  Signature signature;
  std::string numbered_name;
  const ort::Api* shape_api;  // null where shapes are not inferred

  static const Signature& Of(const CustomOp* op) { return static_cast<const Registration*>(op)->signature; }

  Registration(const Signature& described, int number, const ort::Api* api_for_shapes)
      : CustomOp{}, signature(described), numbered_name(described.name), shape_api(api_for_shapes) {
    if (number > 1) numbered_name.append("_").append(std::to_string(number));
    version = ort::kApiVersion;
    GetName = [](const CustomOp* op) { return static_cast<const Registration*>(op)->numbered_name.c_str(); };
    GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
    GetStartVersion = [](const CustomOp*) { return kOldestVersion; };
    GetEndVersion = [](const CustomOp*) { return kNewestVersion; };
    GetInputTypeCount = [](const CustomOp* op) { return Of(op).inputs.size(); };
    GetInputType = [](const CustomOp* op, size_t i) { return static_cast<int>(Of(op).inputs[i]); };
    GetInputCharacteristic = [](const CustomOp* op, size_t i) {
      return Of(op).is_variadic ? ort::kVariadic : i < Of(op).required_inputs ? ort::kRequired : ort::kOptional;
    };
    GetInputMemoryType = [](const CustomOp*, size_t) { return ort::kDefaultMemory; };
    GetOutputTypeCount = [](const CustomOp* op) { return Of(op).outputs.size(); };
    GetOutputType = [](const CustomOp* op, size_t i) { return static_cast<int>(Of(op).outputs[i]); };
    GetOutputCharacteristic = [](const CustomOp* op, size_t) {
      return Of(op).is_variadic ? ort::kVariadic : ort::kRequired;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](const CustomOp*) { return 1; };
    GetVariadicInputHomogeneity = [](const CustomOp*) { return 0; };
    GetVariadicOutputHomogeneity = [](const CustomOp*) { return 1; };

    CreateKernelV2 = [](const CustomOp* op, const ort::Slot* table, const ort::KernelInfo* node, void** kernel) {
      const ort::Api api{table};
      const char* name = Of(op).name;
      const auto find = [&](const char* attribute) { return ReadAttribute(api, node, attribute); };
      return Guarded(api, name, [&] { *kernel = new Kernel{api, name, MakeNode(name, find, ChooseLevel())}; });
    };
    KernelComputeV2 = [](void* opaque, ort::KernelContext* context) {
      const Kernel& kernel = *static_cast<Kernel*>(opaque);
      SessionHost host(kernel.api, context);
      return Guarded(kernel.api, kernel.name, [&] { kernel.run(host); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };

    if (!shape_api || !signature.infer_shapes) return;
    InferOutputShapeFn = [](const CustomOp* op, ort::ShapeInferContext* context) {
      const ort::Api& api = *static_cast<const Registration*>(op)->shape_api;
      return Guarded(api, Of(op).name, [&] { Of(op).infer_shapes(ShapeContext(api, context)); });
    };
  }
};

// Sessions keep pointers into the domain, so it lasts as long as the process.
ort::Domain* CreateDomain(const ort::Api& api, const char* release) {
  std::pair<int, int> version;
  std::sscanf(release, "%d.%d", &version.first, &version.second);
  static const ort::Api lasting = api;
  const ort::Api* shape_api = version >= kFirstToInferShapes ? &lasting : nullptr;
  if (version >= kFirstToPeek) peek_shape = reinterpret_cast<ort::PeekShape>(api.table[ort::kPeekShapeSlot]);
  ort::Domain* domain = nullptr;
  Check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const Signature& signature : Signatures())
    for (int number = 1; number <= signature.names; ++number)
      Check(api, api.CustomOpDomain_Add(domain, new Registration(signature, number, shape_api)));
  return domain;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                                                         const ort::ApiBase* base) {
  const ort::Slot* table = base->GetApi(ort::kApiVersion);
  if (!table) {
    const auto create_status = reinterpret_cast<decltype(ort::Api::CreateStatus)>(base->GetApi(1)[0]);
    return create_status(ort::kInvalidArgument, "moe_fuse: this onnxruntime is too old for the kernels; upgrade it");
  }
  const ort::Api api{table};
  return Guarded(api, kDomain, [&] {
    static ort::Domain* const domain = CreateDomain(api, base->GetVersionString());
    // Options that hold the domain twice open no session.
    int registered = 0;
    Check(api, api.HasSessionConfigEntry(options, kRegisteredKey, &registered));
    if (registered) return;
    Check(api, api.AddCustomOpDomain(options, domain));
    Check(api, api.AddSessionConfigEntry(options, kRegisteredKey, "1"));
  });
}

// The name of the level that new sessions use; or null, with the reason in `problem`.
extern "C" [[gnu::visibility("default")]] const char* MoeFuseCpuLevel(char* problem, size_t size) {
  try {
    return ChooseLevel().name;
  } catch (const std::exception& error) {
    std::snprintf(problem, size, "%s", error.what());
    return nullptr;
  }
}

}  // namespace moe_fuse
