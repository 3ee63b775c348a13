// What the kernels need from whoever calls them: tensors to read, room for results, and threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace moe_fuse {

// Numbered as in ONNX.
enum class Type {
  kAny = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kBfloat16 = 16
};

constexpr int64_t SizeOf(Type type) {
  if (type == Type::kInt64) return 8;
  return type == Type::kUint8 || type == Type::kBool ? 1 : type == Type::kFloat16 || type == Type::kBfloat16 ? 2 : 4;
}

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

using Shape = std::vector<int64_t>;

// A dense, row-major input. The default stands for an optional input that was left out.
struct Tensor {
  Type type = Type::kAny;
  Shape shape;
  const void* data = nullptr;

  explicit operator bool() const { return type != Type::kAny; }

  template <class T>
  const T* As() const {
    return static_cast<const T*>(data);
  }
};

class Host {
 public:
  virtual ~Host() = default;
  virtual Tensor Input(int index) const = 0;
  virtual void* Output(int index, Type type, const Shape& shape) = 0;
  // An upper bound on the tasks that can run at once.
  virtual int Threads() const = 0;
  // Calls task(0) to task(count - 1) in any order, on any threads, and waits for them.
  virtual void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) = 0;
};

// A malformed node. Kernels check whatever they will index by before they use it.
using NodeError = std::invalid_argument;

inline void Require(bool condition, const char* message) {
  if (!condition) throw NodeError(message);
}

// The largest width, depth or number of experts. It keeps every product of two of them far from overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 24;
void RequireExtent(const char* name, int64_t value, int64_t most = kMaxExtent);

constexpr int64_t kAnyExtent = -1;
void RequireTensor(const char* name, const Tensor& tensor, Type type, const Shape& shape);
void RequireFloatTensor(const char* name, const Tensor& tensor, const Shape& shape);

// Every element of an int32 tensor is at least 0 and below `end`.
void RequireIndices(const char* name, const Tensor& tensor, int64_t end);

}  // namespace moe_fuse
