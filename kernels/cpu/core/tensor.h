// What the kernels need from whoever calls them: tensors to read, room for results, and threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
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

// A malformed node. Kernels check whatever they will index by before they use it.
using NodeError = std::invalid_argument;

inline void Require(bool condition, const char* message) {
  if (!condition) throw NodeError(message);
}

// Not a vector: a decoded token would spend a thirtieth of its time allocating those.
class Shape {
 public:
  Shape() {}
  Shape(const Shape& other) { *this = other; }
  Shape(std::initializer_list<int64_t> extents) : Shape(std::span(extents)) {}
  Shape(std::span<const int64_t> extents) {
    for (const int64_t extent : extents) push_back(extent);
  }

  Shape& operator=(const Shape& other) {
    for (size_t axis = 0; axis < other.size_; ++axis) extents_[axis] = other.extents_[axis];
    size_ = other.size_;
    return *this;
  }

  void push_back(int64_t extent) {
    Require(size_ < std::size(extents_), "a tensor has more than 32 axes");
    extents_[size_++] = extent;
  }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const int64_t* begin() const { return extents_; }
  const int64_t* end() const { return extents_ + size_; }
  int64_t operator[](size_t axis) const { return extents_[axis]; }
  int64_t back() const { return extents_[size_ - 1]; }
  int64_t& back() { return extents_[size_ - 1]; }

 private:
  size_t size_ = 0;
  int64_t extents_[32];  // only those in use are ever touched
};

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

// Shares light work among the threads. `values` are those that a row reads.
template <class Work>
void ForEachRow(Host& host, int64_t rows, int64_t values, Work work) {
  constexpr int64_t kValuesPerTask = 1 << 15;  // enough to outweigh waking a thread
  const int64_t share = CeilDiv(kValuesPerTask, std::max<int64_t>(1, values));
  host.ParallelFor(CeilDiv(rows, share), [&](int64_t task) {
    for (int64_t row = task * share; row < std::min(rows, (task + 1) * share); ++row) work(row);
  });
}

// Throws if an extent is negative, or if the product is beyond any memory.
int64_t Elements(const Shape& shape);

// The largest width, depth or number of experts. It keeps every product of two of them far from overflow.
constexpr int64_t kMaxExtent = int64_t{1} << 24;
void RequireExtent(const char* name, int64_t value, int64_t most = kMaxExtent);

constexpr int64_t kAnyExtent = -1;
void RequireTensor(const char* name, const Tensor& tensor, Type type, const Shape& shape);
void RequireFloatTensor(const char* name, const Tensor& tensor, const Shape& shape);

// Every element of an int32 tensor is at least 0 and below `end`.
void RequireIndices(const char* name, const Tensor& tensor, int64_t end);

}  // namespace moe_fuse
