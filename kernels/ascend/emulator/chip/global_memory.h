// A tensor or workspace in global memory (GM), which all cores share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "chip/pipes.h"

namespace emulator {

struct Core;

class Region {
 public:
  // The shadow of a writable region has one cell for each element; an input needs none.
  Region(uint8_t* data, size_t bytes, size_t element_bytes, bool writable);

  uint8_t* data() const { return data_; }
  bool Holds(const void* address) const;

  // Both check an access by the core's current instruction, count it, and return where it goes.
  const uint8_t* Read(Core& core, size_t offset, size_t bytes);
  uint8_t* Write(Core& core, size_t offset, size_t bytes);

  void RequireAllWritten() const;

 private:
  static constexpr uint8_t kNobody = 0xFF;
  static constexpr uint8_t kSeveral = 0xFE;

  // Cores are unordered within a phase; SyncAll starts the next.
  struct Touch {
    uint8_t core = kNobody;
    uint8_t phase = 0;
    uint8_t pipe = PIPE_S;
    uint32_t number = 0;
  };

  struct Cell {
    Touch write;
    Touch read;
  };

  struct CacheLine {
    uint8_t writer = kNobody;
    bool cached = false;  // Written by a scalar pipe, whose cache writes whole lines back.
  };

  static Touch Now(const Core& core);
  static void RequireAfter(const Core& core, const Touch& earlier);
  void RequireInside(size_t offset, size_t bytes) const;
  void ClaimLines(const Core& core, size_t offset, size_t bytes);

  uint8_t* data_;
  size_t bytes_;
  size_t element_bytes_;
  bool writable_;
  std::vector<Cell> cells_;
  std::vector<CacheLine> lines_;
};

}  // namespace emulator
