#include "chip/global_memory.h"

#include <algorithm>

#include "chip/core.h"

namespace emulator {
namespace {

constexpr size_t kCacheLineBytes = 64;

}  // namespace

Region::Region(uint8_t* data, size_t bytes, size_t element_bytes, bool writable)
    : data_(data),
      bytes_(bytes),
      element_bytes_(element_bytes),
      writable_(writable),
      cells_(writable ? bytes / element_bytes : 0),
      lines_(writable ? bytes / kCacheLineBytes + 1 : 0) {}

bool Region::Holds(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data_) < bytes_;
}

const uint8_t* Region::Read(Core& core, size_t offset, size_t bytes) {
  RequireInside(offset, bytes);
  for (size_t at = offset; writable_ && at < offset + bytes; at += element_bytes_) {
    Cell& cell = cells_[at / element_bytes_];
    Require(cell.write.core != kNobody, "uninitialised global memory is read");
    RequireAfter(core, cell.write);
    const bool shared = cell.read.core != kNobody && cell.read.core != core.index && cell.read.phase == core.phase;
    cell.read = Now(core);
    cell.read.core = shared ? kSeveral : cell.read.core;
  }
  core.counts.bytes_read += bytes;
  return data_ + offset;
}

uint8_t* Region::Write(Core& core, size_t offset, size_t bytes) {
  RequireInside(offset, bytes);
  Require(writable_, "an input is written");
  ClaimLines(core, offset, bytes);
  for (size_t at = offset; at < offset + bytes; at += element_bytes_) {
    Cell& cell = cells_[at / element_bytes_];
    RequireAfter(core, cell.write);
    RequireAfter(core, cell.read);
    cell.write = Now(core);
  }
  core.counts.bytes_written += bytes;
  return data_ + offset;
}

void Region::RequireAllWritten() const {
  const auto written = [](const Cell& cell) { return cell.write.core != kNobody; };
  Require(std::all_of(cells_.begin(), cells_.end(), written), "part of an output is never written");
}

Region::Touch Region::Now(const Core& core) {
  const Stamp stamp = core.pipes.Current();
  return {core.index, core.phase, static_cast<uint8_t>(stamp.pipe), stamp.number};
}

void Region::RequireAfter(const Core& core, const Touch& earlier) {
  if (earlier.core == core.index) {
    core.pipes.RequireAfter({static_cast<pipe_t>(earlier.pipe), earlier.number});
  } else if (earlier.core != kNobody) {
    Require(earlier.phase < core.phase, "missing synchronisation: two cores race for global memory");
  }
}

void Region::RequireInside(size_t offset, size_t bytes) const {
  Require(offset <= bytes_ && bytes <= bytes_ - offset, "global memory is accessed out of range");
}

void Region::ClaimLines(const Core& core, size_t offset, size_t bytes) {
  for (size_t index = offset / kCacheLineBytes; index * kCacheLineBytes < offset + bytes; ++index) {
    CacheLine& line = lines_[index];
    line.writer = line.writer == kNobody || line.writer == core.index ? core.index : kSeveral;
    line.cached |= core.pipes.Current().pipe == PIPE_S;
    Require(!line.cached || line.writer != kSeveral, "cores share a cache line that a scalar pipe writes");
  }
}

}  // namespace emulator
