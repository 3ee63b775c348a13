// Compiles only if binding/ort_api.h agrees with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "binding/ort_api.h"
#include "core/tensor.h"

namespace moe_fuse::ort {

// The binding's spelling of each of onnxruntime's types.
template <class T>
struct Ours : std::conditional<std::is_enum_v<T>, int, T> {};
template <class T>
using Our = typename Ours<T>::type;
template <class T>
struct Ours<T*> : std::type_identity<Our<T>*> {};
template <class T>
struct Ours<const T> : std::type_identity<const Our<T>> {};
template <class Result, class... Parameters, bool kNoexcept>
struct Ours<Result(Parameters...) noexcept(kNoexcept)> : std::type_identity<Our<Result>(Our<Parameters>...)> {};

#define SPELL(theirs, ours) \
  template <>               \
  struct Ours<theirs> : std::type_identity<ours> {};
SPELL(OrtApi, Slot)
SPELL(OrtStatus, Status)
SPELL(OrtSessionOptions, SessionOptions)
SPELL(OrtCustomOpDomain, Domain)
SPELL(OrtKernelInfo, KernelInfo)
SPELL(OrtKernelContext, KernelContext)
SPELL(OrtValue, Value)
SPELL(OrtTensorTypeAndShapeInfo, TensorInfo)
SPELL(OrtCustomOp, CustomOp)
SPELL(OrtShapeInferContext, ShapeInferContext)
SPELL(OrtOpAttr, OpAttr)

#define CHECK_SLOT(slot, name, ...)                             \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(Slot)); \
  static_assert(std::is_same_v<Our<decltype(OrtApi::name)>, decltype(Api::name)>);
MOE_FUSE_ORT_FUNCTIONS(CHECK_SLOT)

#if ORT_API_VERSION >= 24
static_assert(offsetof(OrtApi, GetTensorElementTypeAndShapeDataReference) == kPeekShapeSlot * sizeof(Slot));
static_assert(std::is_same_v<Our<decltype(OrtApi::GetTensorElementTypeAndShapeDataReference)>, PeekShape>);
#endif

#define CHECK_FIELD(Struct, name)                                       \
  static_assert(offsetof(Ort##Struct, name) == offsetof(Struct, name)); \
  static_assert(std::is_same_v<Our<decltype(Ort##Struct::name)>, decltype(Struct::name)>);
CHECK_FIELD(ApiBase, GetApi)
CHECK_FIELD(ApiBase, GetVersionString)
CHECK_FIELD(CustomOp, version)
CHECK_FIELD(CustomOp, GetName)
CHECK_FIELD(CustomOp, GetExecutionProviderType)
CHECK_FIELD(CustomOp, GetInputType)
CHECK_FIELD(CustomOp, GetInputTypeCount)
CHECK_FIELD(CustomOp, GetOutputType)
CHECK_FIELD(CustomOp, GetOutputTypeCount)
CHECK_FIELD(CustomOp, KernelDestroy)
CHECK_FIELD(CustomOp, GetInputCharacteristic)
CHECK_FIELD(CustomOp, GetOutputCharacteristic)
CHECK_FIELD(CustomOp, GetInputMemoryType)
CHECK_FIELD(CustomOp, GetVariadicInputMinArity)
CHECK_FIELD(CustomOp, GetVariadicInputHomogeneity)
CHECK_FIELD(CustomOp, GetVariadicOutputMinArity)
CHECK_FIELD(CustomOp, GetVariadicOutputHomogeneity)
CHECK_FIELD(CustomOp, CreateKernelV2)
CHECK_FIELD(CustomOp, KernelComputeV2)
CHECK_FIELD(CustomOp, InferOutputShapeFn)
CHECK_FIELD(CustomOp, GetStartVersion)
CHECK_FIELD(CustomOp, GetEndVersion)

constexpr bool Same(auto ours, auto theirs) { return static_cast<int>(ours) == static_cast<int>(theirs); }
static_assert(kApiVersion <= ORT_API_VERSION);
static_assert(Same(kInvalidArgument, ORT_INVALID_ARGUMENT) && Same(kDefaultMemory, OrtMemTypeDefault));
static_assert(Same(kRequired, INPUT_OUTPUT_REQUIRED) && Same(kOptional, INPUT_OUTPUT_OPTIONAL));
static_assert(Same(kIntAttribute, ORT_OP_ATTR_INT));
static_assert(Same(Type::kAny, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED));
static_assert(Same(Type::kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
static_assert(Same(Type::kFloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16));
static_assert(Same(Type::kBfloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16));
static_assert(Same(Type::kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8));
static_assert(Same(Type::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32));

}  // namespace moe_fuse::ort
