// Which of a core's instructions are certain to have finished before another starts.
//
// The emulator executes each call at once, but the chip's pipes run side by side and overlap their own instructions.
// So every pipe keeps a vector clock: the latest instruction of each pipe that a flag or a barrier has made it wait
// for.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };

namespace emulator {

// An instruction: its pipe and its number there, from 1. Number 0 finished before the kernel began.
struct Stamp {
  pipe_t pipe = PIPE_S;
  uint32_t number = 0;
};

struct Event {
  pipe_t from;
  pipe_t to;
  int id;

  bool operator<(const Event& other) const { return std::tie(from, to, id) < std::tie(other.from, other.to, other.id); }
};

class Pipes {
 public:
  using Clock = std::array<uint32_t, PIPE_ALL>;

  void Issue(pipe_t pipe);
  Stamp Current() const { return current_; }

  // Faults unless `earlier`, which touched the same memory, has finished before the current instruction.
  void RequireAfter(Stamp earlier) const {
    const bool same = earlier.pipe == current_.pipe && earlier.number == current_.number;
    if (!same && earlier.number > finished_[current_.pipe][earlier.pipe]) {
      ReportRace(earlier.pipe);
    }
  }

  void Barrier(pipe_t pipe);
  void Set(Event event);
  void Wait(Event event);
  void RequireNoFlagSet() const;

  // Queues reserve the ids of their events.
  Event FreeEvent(pipe_t from, pipe_t to) const;
  Event SetReserved(pipe_t from, pipe_t to);
  void WaitReserved(Event event);

 private:
  [[noreturn]] void ReportRace(pipe_t earlier) const;
  Clock Drained(pipe_t pipe) const;

  Stamp current_;
  Clock issued_ = {};
  std::array<Clock, PIPE_ALL> finished_ = {};
  std::map<Event, Clock> flags_;
  std::set<Event> reserved_;
};

}  // namespace emulator
