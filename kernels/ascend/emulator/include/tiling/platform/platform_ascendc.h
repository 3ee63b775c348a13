// The emulator's stand-in for CANN's description of the chip.
#pragma once

#include "chip/core.h"

namespace platform_ascendc {

enum class CoreMemType { L0_C, UB };

class PlatformAscendC {
 public:
  explicit PlatformAscendC(const emulator::Chip* chip) : chip_(*chip) {}

  uint32_t GetCoreNumAic() const { return chip_.cube_cores; }
  uint32_t GetCoreNumAiv() const { return chip_.vector_cores; }
  uint32_t GetLibApiWorkSpaceSize() const { return emulator::Chip::kSystemWorkspaceBytes; }

  void GetCoreMemSize(CoreMemType buffer, uint64_t& bytes) const {
    bytes = buffer == CoreMemType::UB ? emulator::Chip::kUbBytes : emulator::Chip::kL0cBytes;
  }

 private:
  emulator::Chip chip_;
};

}  // namespace platform_ascendc
