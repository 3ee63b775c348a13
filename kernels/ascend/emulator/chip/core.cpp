#include "chip/core.h"

namespace emulator {
namespace {

thread_local Core* running = nullptr;

uint32_t CoresLike(const Core& core) {
  return core.IsCube() ? core.launch.chip.cube_cores : core.launch.chip.vector_cores;
}

}  // namespace

Core& ThisCore() { return *running; }

void Core::Issue(const char* name, pipe_t pipe) {
  call = name;
  Require(pipe == PIPE_S || HasCube() || (pipe == PIPE_FIX) == IsCube(), "this kind of core does not have the unit");
  pipes.Issue(pipe);
}

void Core::SetType(KernelMetaType kernel_type) {
  type = kernel_type;
  Require(launch.blocks * (1 + HasCube()) <= CoresLike(*this), "there are more blocks than cores");
}

uint8_t* Launch::AddInput(const void* data, size_t bytes) {
  return regions_.emplace_back(static_cast<uint8_t*>(const_cast<void*>(data)), bytes, 1, false).data();
}

uint8_t* Launch::AddOutput(void* data, size_t bytes, size_t element_bytes) {
  outputs_.push_back(&regions_.emplace_back(static_cast<uint8_t*>(data), bytes, element_bytes, true));
  return outputs_.back()->data();
}

uint8_t* Launch::AddWorkspace(size_t bytes) {
  workspace_.resize(bytes);
  return regions_.emplace_back(workspace_.data(), bytes, sizeof(uint16_t), true).data();
}

Region* Launch::Find(const void* address) {
  const auto holds = [address](const Region& region) { return region.Holds(address); };
  const auto region = std::find_if(regions_.begin(), regions_.end(), holds);
  return region == regions_.end() ? nullptr : &*region;
}

std::vector<Counts> Launch::Run(const std::function<void()>& kernel) {
  Require(blocks > 0, "there are no blocks");
  kernel_ = kernel;
  try {
    RunRemainingCores();
  } catch (const Fault& fault) {
    throw Fault(std::string(fault.what()) + " (core " + std::to_string(running->index) + ", at " + running->call + ")");
  }
  for (const Region* output : outputs_) {
    output->RequireAllWritten();
  }
  std::vector<Counts> counts(CoresLike(cores_.front()));
  std::transform(cores_.begin(), cores_.end(), counts.begin(), [](const Core& core) { return core.counts; });
  return counts;
}

void Launch::SyncAll(Core& core) {
  core.call = "SyncAll";
  Require(core.type == KERNEL_TYPE_MIX_AIV_1_0, "this type of kernel has no synchronisation between cores");
  Require(all_at_once_, "cores that are not scheduled all at once can deadlock");
  Require(core.phase == 0, "the emulator has one SyncAll for each launch");
  ++arrivals_;
  RunRemainingCores();
  running = &core;
  Require(arrivals_ == blocks, "a SyncAll that some core does not reach would hang");
  core.pipes.Barrier(PIPE_ALL);
  ++core.phase;
}

void Launch::RunRemainingCores() {
  while (cores_.empty() || cores_.size() < blocks * (1 + cores_.front().HasCube())) {
    Core& core = cores_.emplace_back(*this, cores_.size());
    running = &core;
    core.SetType(KERNEL_TYPE_AIV_ONLY);
    kernel_();
    core.call = "the end";
    core.ub.Reset();
    core.pipes.RequireNoFlagSet();
  }
}

}  // namespace emulator
