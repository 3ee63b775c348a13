// How the emulator reports a broken rule.
#pragma once

#include <stdexcept>
#include <string>

namespace emulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Require(bool condition, const char* rule) {
  if (!condition) {
    throw Fault(rule);
  }
}

}  // namespace emulator
