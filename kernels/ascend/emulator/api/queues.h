// Ascend C's buffers, queues and synchronisation.
#pragma once

#include "api/tensors.h"

using event_t = int;

namespace AscendC {

enum class TPosition { GM, VECIN, VECOUT, VECCALC };

// The two pipes are its digits in base 8.
enum class HardEvent {
  MTE2_V = PIPE_MTE2 * 8 + PIPE_V,
  V_MTE2 = PIPE_V * 8 + PIPE_MTE2,
  MTE3_V = PIPE_MTE3 * 8 + PIPE_V,
  V_MTE3 = PIPE_V * 8 + PIPE_MTE3,
  V_S = PIPE_V * 8 + PIPE_S,
  S_V = PIPE_S * 8 + PIPE_V,
};

}  // namespace AscendC

namespace emulator {

inline Event EventOf(AscendC::HardEvent event, int id) {
  return {static_cast<pipe_t>(static_cast<int>(event) / 8), static_cast<pipe_t>(static_cast<int>(event) % 8), id};
}

// The core, for a call that issues no instruction.
inline Core& Enter(const char* name) {
  ThisCore().call = name;
  return ThisCore();
}

}  // namespace emulator

namespace AscendC {

inline int64_t GetBlockIdx() { return emulator::ThisCore().index; }
inline int64_t GetBlockNum() { return emulator::ThisCore().launch.blocks; }
inline uint8_t* GetUserWorkspace(uint8_t* workspace) { return workspace; }
inline int64_t ScalarCountLeadingZero(uint64_t value) { return value == 0 ? 64 : __builtin_clzll(value); }

inline void SyncAll() { emulator::ThisCore().launch.SyncAll(emulator::ThisCore()); }

template <pipe_t pipe>
void PipeBarrier() {
  emulator::ThisCore().pipes.Barrier(pipe);
}

template <HardEvent event>
void SetFlag(int32_t id) {
  emulator::Enter("SetFlag").pipes.Set(emulator::EventOf(event, id));
}

template <HardEvent event>
void WaitFlag(int32_t id) {
  emulator::Enter("WaitFlag").pipes.Wait(emulator::EventOf(event, id));
}

// Orders a producing and a consuming pipe, with the same flags as the vendor's queue: one set by EnQue and awaited by
// DeQue, and one set by FreeTensor and awaited when the buffer is next allocated.
template <TPosition source, TPosition target, int32_t depth>
class TQueBind {
 public:
  // Not defaulted, or the test that compiles kernels as device code would take them for the host's.
  TQueBind() {}
  ~TQueBind() {}

  template <typename T>
  LocalTensor<T> AllocTensor() {
    emulator::Core& core = emulator::Enter("AllocTensor");
    for (size_t tried = 0; tried < buffers_.size(); ++tried) {
      emulator::Buffer& buffer = *buffers_[cursor_++ % buffers_.size()];
      if (buffer.state == State::kFree) {
        return Hold<T>(core, buffer);
      }
    }
    throw emulator::Fault("unbalanced queue: no buffer is free");
  }

  template <typename T>
  void EnQue(const LocalTensor<T>& tensor) {
    emulator::Core& core = emulator::Enter("EnQue");
    emulator::Require(queued_.size() < depth, "unbalanced queue: it is full");
    Release(tensor, State::kQueued).pending = core.pipes.SetReserved(kProducer, kConsumer);
    queued_.push_back(tensor.buffer());
  }

  template <typename T>
  LocalTensor<T> DeQue() {
    emulator::Core& core = emulator::Enter("DeQue");
    emulator::Require(!queued_.empty(), "unbalanced queue: it is empty");
    emulator::Buffer& buffer = *queued_.front();
    queued_.pop_front();
    return Hold<T>(core, buffer);
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    emulator::Core& core = emulator::Enter("FreeTensor");
    Release(tensor, State::kFree).pending = core.pipes.SetReserved(kConsumer, kProducer);
    core.ub.Forget(*tensor.buffer());
  }

 private:
  friend class TPipe;
  using State = emulator::Buffer::State;

  static constexpr pipe_t kProducer = source == TPosition::VECOUT ? PIPE_V : PIPE_MTE2;
  static constexpr pipe_t kConsumer = target == TPosition::VECIN ? PIPE_V : PIPE_MTE3;

  template <typename T>
  static LocalTensor<T> Hold(emulator::Core& core, emulator::Buffer& buffer) {
    core.ub.Await(buffer);
    buffer.state = State::kHeld;
    return {&buffer, buffer.begin};
  }

  template <typename T>
  emulator::Buffer& Release(const LocalTensor<T>& tensor, State state) {
    const bool ours = std::find(buffers_.begin(), buffers_.end(), tensor.buffer()) != buffers_.end();
    emulator::Require(ours && tensor.buffer()->state == State::kHeld, "unbalanced queue: the tensor is not held");
    tensor.buffer()->state = state;
    return *tensor.buffer();
  }

  std::vector<emulator::Buffer*> buffers_;
  std::deque<emulator::Buffer*> queued_;
  size_t cursor_ = 0;
};

template <TPosition position, int32_t depth>
using TQue = TQueBind<position, position, depth>;

template <TPosition position>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() const {
    return {buffer_, buffer_->begin};
  }

 private:
  friend class TPipe;
  emulator::Buffer* buffer_ = nullptr;
};

// Its state is the core's.
class TPipe {
 public:
  TPipe() { emulator::Enter("TPipe"); }

  template <TPosition source, TPosition target, int32_t depth>
  void InitBuffer(TQueBind<source, target, depth>& queue, uint8_t count, uint32_t bytes) {
    for (uint8_t index = 0; index < count; ++index) {
      queue.buffers_.push_back(&emulator::Enter("InitBuffer").ub.Allocate(bytes));
    }
  }

  template <TPosition position>
  void InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
    buffer.buffer_ = &emulator::Enter("InitBuffer").ub.Allocate(bytes);
  }

  int8_t FetchEventID(HardEvent event) {
    const emulator::Event wanted = emulator::EventOf(event, 0);
    return emulator::ThisCore().pipes.FreeEvent(wanted.from, wanted.to).id;
  }

  void Reset() { emulator::Enter("Reset").ub.Reset(); }
};

inline TPipe* GetTPipePtr() {
  thread_local TPipe pipe;
  return &pipe;
}

}  // namespace AscendC
