#include "chip/pipes.h"

#include <algorithm>

#include "chip/fault.h"

namespace emulator {
namespace {

constexpr int kEventIds = 8;
constexpr const char* kPipeNames[] = {"S", "V", "MTE2", "MTE3", "FIX"};

void Join(Pipes::Clock& clock, const Pipes::Clock& other) {
  std::transform(clock.begin(), clock.end(), other.begin(), clock.begin(),
                 [](uint32_t a, uint32_t b) { return std::max(a, b); });
}

}  // namespace

void Pipes::Issue(pipe_t pipe) {
  if (pipe == PIPE_S) {  // No other pipe keeps its own order.
    Barrier(pipe);
  }
  current_ = {pipe, ++issued_[pipe]};
}

void Pipes::Barrier(pipe_t pipe) {
  if (pipe == PIPE_ALL) {
    finished_.fill(issued_);
  } else {
    finished_[pipe] = Drained(pipe);
  }
}

void Pipes::Set(Event event) {
  Require(event.id >= 0 && event.id < kEventIds, "an event id is outside 0 to 7");
  Require(flags_.emplace(event, Drained(event.from)).second, "a flag is set twice without a wait");
}

void Pipes::Wait(Event event) {
  const auto flag = flags_.extract(event);
  Require(!flag.empty(), "a wait for a flag that is not set would hang");
  Join(finished_[event.to], flag.mapped());
  if (event.to == PIPE_S) {  // The scalar pipe issues all instructions, so the others wait with it.
    for (Clock& clock : finished_) {
      Join(clock, flag.mapped());
    }
  }
}

void Pipes::RequireNoFlagSet() const { Require(flags_.empty(), "a flag is left set for the next kernel"); }

Event Pipes::FreeEvent(pipe_t from, pipe_t to) const {
  Event event = {from, to, 0};
  while (reserved_.count(event)) {
    ++event.id;
  }
  return event;
}

Event Pipes::SetReserved(pipe_t from, pipe_t to) {
  const Event event = FreeEvent(from, to);
  Set(event);
  reserved_.insert(event);
  return event;
}

void Pipes::WaitReserved(Event event) {
  Wait(event);
  reserved_.erase(event);
}

void Pipes::ReportRace(pipe_t earlier) const {
  throw Fault(std::string("missing synchronisation: pipe ") + kPipeNames[current_.pipe] + " does not wait for pipe " +
              kPipeNames[earlier]);
}

// What has finished once the pipe is idle.
Pipes::Clock Pipes::Drained(pipe_t pipe) const {
  Clock clock = finished_[pipe];
  clock[pipe] = issued_[pipe];
  return clock;
}

}  // namespace emulator
