// The emulator's stand-in for CANN's description of the chip.
#pragma once

#include "chip/core.h"

namespace platform_ascendc {

enum class CoreMemType { L0_A, L0_B, L0_C, L1, UB };

class PlatformAscendC {
 public:
  explicit PlatformAscendC(const emulator::Chip* chip) : chip_(*chip) {}

  uint32_t GetCoreNumAic() const { return chip_.cube_cores; }
  uint32_t GetCoreNumAiv() const { return chip_.vector_cores; }
  uint32_t GetLibApiWorkSpaceSize() const { return emulator::Chip::kSystemWorkspaceBytes; }

  void GetCoreMemSize(CoreMemType buffer, uint64_t& bytes) const {
    using emulator::Chip;
    constexpr uint64_t kBytes[] = {Chip::kL0OperandBytes, Chip::kL0OperandBytes, Chip::kL0cBytes, Chip::kL1Bytes,
                                   Chip::kUbBytes};
    bytes = kBytes[static_cast<int>(buffer)];
  }

 private:
  emulator::Chip chip_;
};

}  // namespace platform_ascendc
