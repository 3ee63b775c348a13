// The part of onnxruntime's C API that the binding uses.
//
// onnxruntime's wheel has no headers, but the API is an append-only table of function pointers, so a few slot numbers
// are all that it takes. tests/kernels/native/ort_api_check.cc compares each declaration with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moe_fuse::ort {

// onnxruntime 1.17, the first with KernelContext_ParallelFor.
constexpr uint32_t kApiVersion = 17;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TensorInfo;
struct CustomOp;
struct ShapeInferContext;
struct OpAttr;

constexpr int kInvalidArgument = 2;
constexpr int kRequired = 0, kOptional = 1, kVariadic = 2;
constexpr int kDefaultMemory = 0;
constexpr int kIntAttribute = 1;

// X(slot, name, result, parameters...)
#define MOE_FUSE_ORT_FUNCTIONS(X)                                                                            \
  X(0, CreateStatus, Status*, int, const char*)                                                              \
  X(2, GetErrorMessage, const char*, const Status*)                                                          \
  X(26, CreateCustomOpDomain, Status*, const char*, Domain**)                                                \
  X(27, CustomOpDomain_Add, Status*, Domain*, const CustomOp*)                                               \
  X(28, AddCustomOpDomain, Status*, SessionOptions*, Domain*)                                                \
  X(51, GetTensorMutableData, Status*, Value*, void**)                                                       \
  X(57, CreateTensorTypeAndShapeInfo, Status*, TensorInfo**)                                                 \
  X(58, SetTensorElementType, Status*, TensorInfo*, int)                                                     \
  X(59, SetDimensions, Status*, TensorInfo*, const int64_t*, size_t)                                         \
  X(60, GetTensorElementType, Status*, const TensorInfo*, int*)                                              \
  X(61, GetDimensionsCount, Status*, const TensorInfo*, size_t*)                                             \
  X(62, GetDimensions, Status*, const TensorInfo*, int64_t*, size_t)                                         \
  X(63, GetSymbolicDimensions, Status*, const TensorInfo*, const char**, size_t)                             \
  X(65, GetTensorTypeAndShape, Status*, const Value*, TensorInfo**)                                          \
  X(85, KernelInfoGetAttribute_float, Status*, const KernelInfo*, const char*, float*)                       \
  X(86, KernelInfoGetAttribute_int64, Status*, const KernelInfo*, const char*, int64_t*)                     \
  X(87, KernelInfoGetAttribute_string, Status*, const KernelInfo*, const char*, char*, size_t*)              \
  X(88, KernelContext_GetInputCount, Status*, const KernelContext*, size_t*)                                 \
  X(90, KernelContext_GetInput, Status*, const KernelContext*, size_t, const Value**)                        \
  X(91, KernelContext_GetOutput, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**)           \
  X(93, ReleaseStatus, void, Status*)                                                                        \
  X(99, ReleaseTensorTypeAndShapeInfo, void, TensorInfo*)                                                    \
  X(130, AddSessionConfigEntry, Status*, SessionOptions*, const char*, const char*)                          \
  X(237, HasSessionConfigEntry, Status*, const SessionOptions*, const char*, int*)                           \
  X(267, ShapeInferContext_GetInputCount, Status*, const ShapeInferContext*, size_t*)                        \
  X(268, ShapeInferContext_GetInputTypeShape, Status*, const ShapeInferContext*, size_t, TensorInfo**)       \
  X(269, ShapeInferContext_GetAttribute, Status*, const ShapeInferContext*, const char*, const OpAttr**)     \
  X(270, ShapeInferContext_SetOutputTypeShape, Status*, const ShapeInferContext*, size_t, const TensorInfo*) \
  X(271, SetSymbolicDimensions, Status*, TensorInfo*, const char**, size_t)                                  \
  X(272, ReadOpAttr, Status*, const OpAttr*, int, void*, size_t, size_t*)                                    \
  X(274, KernelContext_ParallelFor, Status*, const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*)

using Slot = void (*)();

// GetTensorElementTypeAndShapeDataReference, from onnxruntime 1.24 on. Unlike the older calls it allocates nothing.
using PeekShape = Status* (*)(const Value*, int*, const int64_t**, size_t*);
constexpr int kPeekShapeSlot = 414;

struct ApiBase {
  const Slot* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct Api {
  const Slot* table;

#define MOE_FUSE_DECLARE(slot, name, Result, ...) \
  Result (*name)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(table[slot]);
  MOE_FUSE_ORT_FUNCTIONS(MOE_FUSE_DECLARE)
#undef MOE_FUSE_DECLARE
};

// What onnxruntime calls. The slots typed as Slot stay null.
struct CustomOp {
  uint32_t version;
  Slot CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  Slot KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Slot*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  Status* (*InferOutputShapeFn)(const CustomOp*, ShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

}  // namespace moe_fuse::ort
