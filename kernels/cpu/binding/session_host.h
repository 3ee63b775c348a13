// One run of one node in an onnxruntime session, as the kernels' Host.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#include "binding/ort_api.h"
#include "core/tensor.h"

namespace moe_fuse {

inline void Check(const ort::Api& api, ort::Status* status) {
  const std::unique_ptr<ort::Status, void (*)(ort::Status*)> owned(status, api.ReleaseStatus);
  if (status) throw std::runtime_error(api.GetErrorMessage(status));
}

inline bool Succeeded(const ort::Api& api, ort::Status* status) {
  if (status) api.ReleaseStatus(status);
  return !status;
}

// Null if this onnxruntime lacks it. It is set once, before any session opens.
inline ort::PeekShape peek_shape = nullptr;

class SessionHost final : public Host {
 public:
  SessionHost(const ort::Api& api, ort::KernelContext* context) : api_(api), context_(context) {}

  Tensor Input(int index) const override {
    size_t count = 0;
    Check(api_, api_.KernelContext_GetInputCount(context_, &count));
    const ort::Value* value = nullptr;
    if (static_cast<size_t>(index) < count) Check(api_, api_.KernelContext_GetInput(context_, index, &value));
    return value ? View(value) : Tensor{};
  }

  void* Output(int index, Type type, const Shape& shape) override {
    ort::Value* value = nullptr;
    Check(api_, api_.KernelContext_GetOutput(context_, index, shape.begin(), shape.size(), &value));
    Require(value, "an output is missing");
    const Tensor output = View(value);
    Require(output.type == type, "an output has the wrong element type");
    return const_cast<void*>(output.data);
  }

  // The API does not tell the size of the session's pool. Tasks beyond it find the work done, and return at once.
  int Threads() const override {
    static const int cores = std::max(1u, std::thread::hardware_concurrency());
    return cores;
  }

  void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) override {
    if (count == 0) return;
    if (count == 1) return task(0);
    struct Loop {
      const std::function<void(int64_t)>& task;
      std::mutex mutex = {};
      std::exception_ptr failure = {};  // must not unwind through the pool's threads
    } loop{task};
    const auto run = [](void* opaque, size_t index) {
      Loop& loop = *static_cast<Loop*>(opaque);
      try {
        loop.task(static_cast<int64_t>(index));
      } catch (...) {
        const std::lock_guard lock(loop.mutex);
        loop.failure = std::current_exception();
      }
    };
    Check(api_, api_.KernelContext_ParallelFor(context_, run, count, 0, &loop));
    if (loop.failure) std::rethrow_exception(loop.failure);
  }

 private:
  Tensor View(const ort::Value* value) const {
    int type = 0;
    size_t rank = 0;
    void* data = nullptr;
    Check(api_, api_.GetTensorMutableData(const_cast<ort::Value*>(value), &data));
    if (const int64_t* sizes = nullptr; peek_shape) {
      Check(api_, peek_shape(value, &type, &sizes, &rank));
      return {static_cast<Type>(type), Shape(std::span(sizes, rank)), data};
    }
    ort::TensorInfo* info = nullptr;
    Check(api_, api_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<ort::TensorInfo, void (*)(ort::TensorInfo*)> owned(info, api_.ReleaseTensorTypeAndShapeInfo);
    Check(api_, api_.GetTensorElementType(info, &type));
    Check(api_, api_.GetDimensionsCount(info, &rank));
    std::vector<int64_t> shape(rank);
    Check(api_, api_.GetDimensions(info, shape.data(), rank));
    return {static_cast<Type>(type), Shape(shape), data};
  }

  const ort::Api& api_;
  ort::KernelContext* context_;
};

}  // namespace moe_fuse
