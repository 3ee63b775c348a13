#include "chip/unified_buffer.h"

namespace emulator {

Buffer& UnifiedBuffer::Allocate(size_t bytes) {
  constexpr size_t kMaxBuffers = 64;
  const size_t size = (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  Require(size > 0, "a buffer is empty");
  Require(buffers_.size() < kMaxBuffers, "there are more than 64 buffers");
  RequireSpare(size);
  Buffer& buffer = buffers_.emplace_back(Buffer{Used(), Used() + size});
  blocks_.resize(std::max(blocks_.size(), buffer.end / kBlockBytes));
  Forget(buffer);
  return buffer;
}

void UnifiedBuffer::Forget(const Buffer& buffer) {
  for (size_t address = buffer.begin; address < buffer.end; address += kBlockBytes) {
    blocks_[address / kBlockBytes].defined = 0;
  }
}

void UnifiedBuffer::Await(Buffer& buffer) {
  if (buffer.pending) {
    pipes_.WaitReserved(*buffer.pending);
    buffer.pending.reset();
  }
}

void UnifiedBuffer::RequireSpare(size_t bytes) const {
  Require(Used() + bytes <= capacity_, "UB capacity is exceeded");
}

void UnifiedBuffer::Reset() {
  for (Buffer& buffer : buffers_) {
    Require(buffer.state == Buffer::State::kFree, "unbalanced queue: a tensor is never freed");
    Await(buffer);
  }
  buffers_.clear();
}

}  // namespace emulator
