// A core, and one launch of a kernel on several.
#pragma once

#include <deque>
#include <functional>

#include "chip/global_memory.h"
#include "chip/unified_buffer.h"

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_AIC_ONLY, KERNEL_TYPE_MIX_AIV_1_0, KERNEL_TYPE_MIX_AIC_1_2 };

namespace emulator {

// Atlas A2. Its models differ only in their number of cores.
struct Chip {
  uint32_t cube_cores;
  uint32_t vector_cores;

  static constexpr size_t kUbBytes = 192 * 1024;
  static constexpr size_t kL1Bytes = 512 * 1024;
  static constexpr size_t kL0OperandBytes = 64 * 1024;  // Each of L0A and L0B.
  static constexpr size_t kL0cBytes = 128 * 1024;
  static constexpr size_t kBiasTableBytes = 1024;
  static constexpr size_t kSystemWorkspaceBytes = 16 * 1024 * 1024;
};

struct Counts {
  uint64_t bytes_read;
  uint64_t bytes_written;
  uint64_t multiply_adds;
  uint64_t padded_multiply_adds;  // With each side rounded up to the cube's 16.
  uint64_t bytes_read_past_l2;
};

class Launch;

struct Core {
  Core(Launch& launch, uint8_t index) : launch(launch), index(index) {}

  // Starts an instruction. Faults name `call`.
  void Issue(const char* name, pipe_t pipe);
  void SetType(KernelMetaType kernel_type);
  bool IsCube() const { return type == KERNEL_TYPE_AIC_ONLY; }
  // A block is then a cube core and two vector cores. Only those run, and each is charged with what it requests.
  bool HasCube() const { return type == KERNEL_TYPE_MIX_AIC_1_2; }

  Launch& launch;
  uint8_t index;
  uint8_t phase = 0;
  KernelMetaType type = KERNEL_TYPE_AIV_ONLY;
  const char* call = "the start";
  Pipes pipes;
  UnifiedBuffer ub{pipes, Chip::kUbBytes};
  Counts counts = {};
};

// The core whose code is running.
Core& ThisCore();

// Runs the cores one after another on the calling thread, so that a fault is the same every time. A core that reaches
// SyncAll runs the remaining ones from there, which allows one SyncAll in a launch.
class Launch {
 public:
  Launch(Chip chip, uint32_t blocks, bool all_at_once) : chip(chip), blocks(blocks), all_at_once_(all_at_once) {}

  uint8_t* AddInput(const void* data, size_t bytes);
  uint8_t* AddOutput(void* data, size_t bytes, size_t element_bytes);
  // The kernel's own part: the system's is left out.
  uint8_t* AddWorkspace(size_t bytes);
  Region* Find(const void* address);

  // Returns the counts of all the chip's cores of the kernel's kind.
  std::vector<Counts> Run(const std::function<void()>& kernel);
  void SyncAll(Core& core);

  const Chip chip;
  const uint32_t blocks;

 private:
  void RunRemainingCores();

  bool all_at_once_;
  std::function<void()> kernel_;
  std::deque<Region> regions_;
  std::vector<const Region*> outputs_;
  std::vector<uint8_t> workspace_;
  std::deque<Core> cores_;
  uint32_t arrivals_ = 0;
};

}  // namespace emulator
