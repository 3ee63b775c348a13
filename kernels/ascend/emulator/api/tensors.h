// Ascend C's tensors.
#pragma once

#include <type_traits>

#include "chip/core.h"
#include "chip/numbers.h"

namespace emulator {

template <typename T, typename... Allowed>
constexpr bool kOneOf = (std::is_same_v<T, Allowed> || ...);

inline void RequireType(bool supported) { Require(supported, "Atlas A2 lacks this call for this type"); }

}  // namespace emulator

namespace AscendC {

template <typename T, typename U>
using IsSameType = std::is_same<T, U>;

// The members in lower case, and Read and Write, are the emulator's own.
template <typename T>
class LocalTensor {
 public:
  LocalTensor() = default;
  LocalTensor(emulator::Buffer* buffer, size_t address) : buffer_(buffer), address_(address) {}

  LocalTensor operator[](uint32_t index) const { return {buffer_, address_ + size_t{index} * sizeof(T)}; }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {buffer_, address_};
  }

  T GetValue(uint32_t index) const {
    emulator::ThisCore().Issue("GetValue", PIPE_S);
    return Read(index).Defined();
  }

  void SetValue(uint32_t index, T value) const {
    emulator::ThisCore().Issue("SetValue", PIPE_S);
    Write(index, {value});
  }

  emulator::Lane<T> Read(size_t index) const { return ub_->template Read<T>(Locate(index)); }
  void Write(size_t index, emulator::Lane<T> lane) const { ub_->Write(Locate(index), lane); }
  emulator::Buffer* buffer() const { return buffer_; }
  size_t address() const { return address_; }

 private:
  size_t Locate(size_t index) const {
    const size_t address = address_ + index * sizeof(T);
    emulator::Require(buffer_ != nullptr && address + sizeof(T) <= buffer_->end, "a buffer is accessed out of range");
    return address;
  }

  emulator::UnifiedBuffer* ub_ = &emulator::ThisCore().ub;
  emulator::Buffer* buffer_ = nullptr;
  size_t address_ = 0;
};

enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL };

template <typename T>
class GlobalTensor {
 public:
  void SetL2CacheHint(CacheMode mode) { past_l2_ = mode == CacheMode::CACHE_MODE_DISABLE; }

  void SetGlobalBuffer(T* address) {
    region_ = emulator::ThisCore().launch.Find(address);
    offset_ = region_ == nullptr ? 0 : reinterpret_cast<uint8_t*>(address) - region_->data();
  }

  GlobalTensor operator[](uint64_t index) const {
    GlobalTensor moved = *this;
    moved.offset_ += index * sizeof(T);
    return moved;
  }

  T GetValue(uint64_t index) const {
    emulator::ThisCore().Issue("GetValue", PIPE_S);
    return *(*this)[index].Read(1);
  }

  void SetValue(uint64_t index, T value) const {
    emulator::ThisCore().Issue("SetValue", PIPE_S);
    *(*this)[index].Write(1) = value;
  }

  const T* Read(size_t count) const {
    emulator::ThisCore().counts.bytes_read_past_l2 += past_l2_ * count * sizeof(T);
    return reinterpret_cast<const T*>(region().Read(emulator::ThisCore(), offset_, count * sizeof(T)));
  }

  T* Write(size_t count) const {
    return reinterpret_cast<T*>(region().Write(emulator::ThisCore(), offset_, count * sizeof(T)));
  }

 private:
  emulator::Region& region() const {
    emulator::Require(region_ != nullptr, "global memory is accessed out of range");
    return *region_;
  }

  emulator::Region* region_ = nullptr;
  size_t offset_ = 0;
  bool past_l2_ = false;
};

}  // namespace AscendC

namespace emulator {

template <typename... Ts>
void RequireAligned(size_t alignment, const AscendC::LocalTensor<Ts>&... operands) {
  Require(((operands.address() % alignment == 0) && ...), "an operand in UB is misaligned");
}

// Starts an instruction whose operands in UB must start on blocks.
template <typename... Ts>
void Issue(const char* name, pipe_t pipe, const AscendC::LocalTensor<Ts>&... operands) {
  ThisCore().Issue(name, pipe);
  RequireAligned(kBlockBytes, operands...);
}

inline void RequireRepeats(size_t repeats) { Require(repeats <= kMaxRepeats, "there are more than 255 repeats"); }

template <typename T, typename U>
void RequireApart(const AscendC::LocalTensor<T>& a, size_t a_count, const AscendC::LocalTensor<U>& b, size_t b_count) {
  Require(a.address() + a_count * sizeof(T) <= b.address() || b.address() + b_count * sizeof(U) <= a.address(),
          "a result overlaps an operand");
}

}  // namespace emulator
