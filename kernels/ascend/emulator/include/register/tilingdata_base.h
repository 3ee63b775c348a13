// The emulator's stand-in for CANN's tiling macros. One struct serves the host, by its setters, and the kernel.
#pragma once

#include <cstdint>
#include <cstring>

#include "chip/fault.h"

#define BEGIN_TILING_DATA_DEF(Name)                                                \
  struct Name {                                                                    \
    size_t GetDataSize() const { return sizeof(*this); }                           \
    void SaveToBuffer(void* buffer, size_t capacity) const {                       \
      emulator::Require(sizeof(*this) <= capacity, "the tiling data is too long"); \
      std::memcpy(buffer, this, sizeof(*this));                                    \
    }

#define TILING_DATA_FIELD_DEF(Type, name)       \
  void set_##name(Type value) { name = value; } \
  Type name = 0

#define TILING_DATA_FIELD_DEF_STRUCT(Type, name) Type name = {}
#define END_TILING_DATA_DEF }
#define REGISTER_TILING_DATA_CLASS(Operator, Name)
