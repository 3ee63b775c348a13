// A vector core's local memory (UB), and the buffers that a kernel carves from it.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <optional>
#include <vector>

#include "chip/fault.h"
#include "chip/pipes.h"

namespace emulator {

constexpr size_t kBlockBytes = 32;
constexpr size_t kRepeatBytes = 256;
constexpr size_t kMaxRepeats = 255;

// Padding may be computed with, as on the chip. What comes of it stays undefined, and faults only when it is stored,
// sorted, used as an address or read by the scalar pipe.
template <typename T>
struct Lane {
  T value;
  bool defined = true;

  T Defined() const {
    Require(defined, "an uninitialised value is used");
    return value;
  }
};

// One of the buffers of a TQue, or a TBuf.
struct Buffer {
  enum class State { kFree, kHeld, kQueued };

  size_t begin;
  size_t end;
  State state = State::kFree;
  std::optional<Event> pending = std::nullopt;  // To be waited for before its next use.
};

class UnifiedBuffer {
 public:
  UnifiedBuffer(Pipes& pipes, size_t capacity) : pipes_(pipes), capacity_(capacity) {}

  Buffer& Allocate(size_t bytes);
  void Forget(const Buffer& buffer);
  void Await(Buffer& buffer);
  void RequireSpare(size_t bytes) const;
  // Gives all space back. Who touched it last is remembered, since pipes may still be at work there.
  void Reset();

  template <typename T>
  Lane<T> Read(size_t address) {
    Block& block = blocks_[address / kBlockBytes];
    pipes_.RequireAfter(block.write);
    block.reads[pipes_.Current().pipe] = pipes_.Current().number;
    Lane<T> lane = {T(), (block.defined & Bits<T>(address)) == Bits<T>(address)};
    std::memcpy(&lane.value, &block.bytes[address % kBlockBytes], sizeof(T));
    return lane;
  }

  template <typename T>
  void Write(size_t address, Lane<T> lane) {
    Block& block = blocks_[address / kBlockBytes];
    pipes_.RequireAfter(block.write);
    for (size_t pipe = 0; pipe < block.reads.size(); ++pipe) {
      pipes_.RequireAfter({static_cast<pipe_t>(pipe), block.reads[pipe]});
    }
    block.write = pipes_.Current();
    block.defined = lane.defined ? block.defined | Bits<T>(address) : block.defined & ~Bits<T>(address);
    std::memcpy(&block.bytes[address % kBlockBytes], &lane.value, sizeof(T));
  }

 private:
  struct Block {
    uint8_t bytes[kBlockBytes];
    uint32_t defined;  // A bit for each byte.
    Stamp write;
    Pipes::Clock reads;
  };

  template <typename T>
  static uint32_t Bits(size_t address) {
    return ((1u << sizeof(T)) - 1) << address % kBlockBytes;
  }

  size_t Used() const { return buffers_.empty() ? 0 : buffers_.back().end; }

  Pipes& pipes_;
  size_t capacity_;
  std::deque<Buffer> buffers_;
  std::vector<Block> blocks_;
};

}  // namespace emulator
