// Small kernels that each break one rule of the chip. Prints a line for each: name|expected fault|reported fault.
#include <iostream>

#include "kernel_operator.h"
#include "lib/matmul_intf.h"

namespace {

using namespace AscendC;

constexpr uint32_t kLanes = 64;
const DataCopyExtParams kWholeRow(1, kLanes * sizeof(float), 0, 0, 0);

// What each kernel starts with: an input and a workspace of kLanes floats, and three buffers with `a` filled.
struct Kit {
  Kit(uint8_t* input_address, uint8_t* workspace_address) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIV_1_0);
    input.SetGlobalBuffer(reinterpret_cast<float*>(input_address));
    shared.SetGlobalBuffer(reinterpret_cast<float*>(workspace_address));
    Duplicate(a, 1.0f, kLanes);
    PipeBarrier<PIPE_ALL>();
    pipe.InitBuffer(queue, 2, kLanes * sizeof(float));
  }

  LocalTensor<float> Buffer(uint32_t lanes) {
    TBuf<TPosition::VECCALC> buffer;
    pipe.InitBuffer(buffer, lanes * sizeof(float));
    return buffer.Get<float>();
  }

  void Load(const LocalTensor<float>& to, uint32_t first = 0) {
    DataCopyPad(to, input[first], kWholeRow, DataCopyPadExtParams<float>());
  }

  void Store(const LocalTensor<float>& from) { DataCopyPad(shared, from, kWholeRow); }

  TPipe pipe;
  GlobalTensor<float> input, shared;
  LocalTensor<float> a = Buffer(kLanes), b = Buffer(kLanes), pairs = Buffer(2 * kLanes);
  LocalTensor<uint32_t> indices = a.ReinterpretCast<uint32_t>();
  TQue<TPosition::VECIN, 1> queue;
};

void Report(const char* name, const char* expected, const std::function<void()>& attempt) {
  std::cout << name << '|' << expected << '|';
  try {
    attempt();
  } catch (const emulator::Fault& fault) {
    std::cout << fault.what();
  }
  std::cout << '\n';
}

void Probe(const char* name, const char* expected, void (*kernel)(Kit&), uint32_t blocks = 1, bool at_once = true) {
  const std::array<float, kLanes> input = {};
  emulator::Launch launch({20, 40}, blocks, at_once);
  uint8_t* input_address = launch.AddInput(input.data(), sizeof(input));
  uint8_t* workspace_address = launch.AddWorkspace(sizeof(input));
  Report(name, expected, [&] {
    launch.Run([&] {
      Kit kit(input_address, workspace_address);
      kernel(kit);
    });
  });
}

// clang-format off
void ProbeLimits() {
  Probe("UB too small", "capacity", [](Kit& k) { k.Buffer(48 * 1024); });
  Probe("Select without its reserve", "capacity", [](Kit& k) {
    k.Buffer(46 * 1024);
    Select(k.b, k.a.ReinterpretCast<uint8_t>(), k.a, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, kLanes);
  });
  Probe("too many buffers", "64 buffers", [](Kit& k) { k.pipe.InitBuffer(k.queue, 60, 32); });
  Probe("too many blocks", "more blocks than cores", [](Kit&) {}, 41);
  Probe("misaligned operand", "misaligned", [](Kit& k) { Exp(k.b, k.a[1], 8); });
  Probe("misaligned load", "misaligned", [](Kit& k) { k.Load(k.pairs[4]); });
  Probe("misaligned sort", "misaligned", [](Kit& k) { Sort32(k.pairs[8], k.a, k.indices, 1); });
  Probe("misaligned maximum", "misaligned", [](Kit& k) {
    WholeReduceMax(k.b[1], k.a, 8, 1, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE);
  });
  Probe("broadcast onto one block", "stride is zero", [](Kit& k) { Brcb(k.b, k.a, 1, BrcbRepeatParams(0, 8)); });
  Probe("copy of part of a block", "round this count down", [](Kit& k) { DataCopy(k.b, k.a, 12); });
  Probe("copy of too many rows", "4095 rows", [](Kit& k) { DataCopyPad(k.shared, k.a, {4096, 4, 0, 0, 0}); });
  Probe("too many repeats", "255 repeats", [](Kit& k) { Sort32(k.pairs, k.a, k.indices, 256); });
  Probe("mask too long", "longer than a repeat", [](Kit& k) { WholeReduceSum(k.b, k.a, 65, 1, 1, 1, 8); });
  Probe("comparison of part of a repeat", "whole repeats", [](Kit& k) {
    Compare(k.b.ReinterpretCast<uint8_t>(), k.a, k.a, CMPMODE::EQ, 32);
  });
  Probe("partial overlap", "overlaps", [](Kit& k) { Exp(k.a[8], k.a, 16); });
}

void ProbeTypes() {
  Probe("bfloat16 arithmetic", "lacks", [](Kit& k) {
    const auto x = k.a.ReinterpretCast<bfloat16_t>();
    Add(x, x, x, 16);
  });
  Probe("bfloat16 to half", "lacks", [](Kit& k) {
    Cast(k.b.ReinterpretCast<half>(), k.a.ReinterpretCast<bfloat16_t>(), RoundMode::CAST_RINT, 16);
  });
  Probe("bfloat16 without rounding", "lacks", [](Kit& k) {
    Cast(k.b.ReinterpretCast<bfloat16_t>(), k.a, RoundMode::CAST_NONE, 16);
  });
  Probe("order of integers", "lacks", [](Kit& k) {
    CompareScalar(k.b.ReinterpretCast<uint8_t>(), k.a.ReinterpretCast<int32_t>(), 0, CMPMODE::LT, kLanes);
  });
  Probe("vector call on a cube core", "does not have the unit", [](Kit& k) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
    Exp(k.b, k.a, 8);
  });
}

void ProbeMemory() {
  Probe("past a buffer", "buffer is accessed out of range", [](Kit& k) { Duplicate(k.a, 0.0f, kLanes + 1); });
  Probe("gather past a buffer", "buffer is accessed out of range", [](Kit& k) { Gather(k.b, k.a, k.indices, 0, 8); });
  Probe("past a tensor", "global memory is accessed out of range", [](Kit& k) { k.Load(k.b, 1); });
  Probe("store to an input", "input is written", [](Kit& k) { DataCopyPad(k.input, k.a, kWholeRow); });
  Probe("uninitialised scalar", "uninitialised value", [](Kit& k) { k.b.GetValue(0); });
  Probe("uninitialised keys", "uninitialised value", [](Kit& k) { Sort32(k.pairs, k.b, k.indices, 1); });
  Probe("uninitialised global memory", "uninitialised global", [](Kit& k) { k.shared.GetValue(0); });
  Probe("store of what came of padding", "uninitialised value", [](Kit& k) {
    Add(k.a, k.a, k.b, kLanes);
    PipeBarrier<PIPE_ALL>();
    k.Store(k.a);
  });
  Probe("sort of a NaN", "NaN", [](Kit& k) {
    k.a.SetValue(3, NAN);
    PipeBarrier<PIPE_ALL>();
    Sort32(k.pairs, k.a, k.indices, 1);
  });
  Report("output left out", "never written", [] {
    float output = 0;
    emulator::Launch launch({20, 40}, 1, false);
    launch.AddOutput(&output, sizeof(output), sizeof(output));
    launch.Run([] {});
  });
}

void ProbePipes() {
  Probe("vector after vector", "V does not wait for pipe V", [](Kit& k) { Exp(k.b, k.a, 8); Exp(k.b, k.b, 8); });
  Probe("vector after load", "V does not wait for pipe MTE2", [](Kit& k) { k.Load(k.b); Exp(k.b, k.b, 8); });
  Probe("load over an operand", "MTE2 does not wait for pipe V", [](Kit& k) { Exp(k.b, k.a, 8); k.Load(k.a); });
  Probe("store after vector", "MTE3 does not wait for pipe V", [](Kit& k) { Exp(k.a, k.a, 8); k.Store(k.a); });
  Probe("store after store", "MTE3 does not wait for pipe MTE3", [](Kit& k) { k.Store(k.a); k.Store(k.a); });
  Probe("scalar after vector", "S does not wait for pipe V", [](Kit& k) { Exp(k.b, k.a, 8); k.b.GetValue(0); });
  Probe("flag set too early", "V does not wait for pipe MTE2", [](Kit& k) {
    SetFlag<HardEvent::MTE2_V>(0);
    k.Load(k.b);
    WaitFlag<HardEvent::MTE2_V>(0);
    Exp(k.b, k.b, 8);
  });
  Probe("wait without set", "would hang", [](Kit&) { WaitFlag<HardEvent::V_S>(0); });
  Probe("set without wait", "left set", [](Kit&) { SetFlag<HardEvent::V_S>(0); });
  Probe("set twice", "set twice", [](Kit&) { SetFlag<HardEvent::V_S>(0); SetFlag<HardEvent::V_S>(0); });
  Probe("ninth event", "outside 0 to 7", [](Kit&) { SetFlag<HardEvent::V_S>(8); });
}

void ProbeQueues() {
  Probe("never freed", "never freed", [](Kit& k) { k.queue.AllocTensor<float>(); });
  Probe("empty queue", "it is empty", [](Kit& k) { k.queue.DeQue<float>(); });
  Probe("foreign tensor", "not held", [](Kit& k) { k.queue.FreeTensor(k.a); });
  Probe("third of two buffers", "no buffer is free", [](Kit& k) {
    for (int i = 0; i < 3; ++i) k.queue.AllocTensor<float>();
  });
  Probe("full queue", "it is full", [](Kit& k) {
    for (int i = 0; i < 2; ++i) k.queue.EnQue(k.queue.AllocTensor<float>());
  });
}

void ProbeCores() {
  Probe("shared cache line", "share a cache line", [](Kit& k) { k.shared.SetValue(GetBlockIdx(), 0); }, 2);
  Probe("a cache line each", "", [](Kit& k) { k.shared.SetValue(GetBlockIdx() * 16, 0); }, 2);
  Probe("two writers", "two cores race", [](Kit& k) { k.Store(k.a); }, 2);
  Probe("two writers in turn", "", [](Kit& k) {
    if (GetBlockIdx() == 0) k.Store(k.a);
    SyncAll();
    if (GetBlockIdx() == 1) k.Store(k.a);
  }, 2);
  Probe("SyncAll skipped", "would hang", [](Kit&) { if (GetBlockIdx() == 1) SyncAll(); }, 2);
  Probe("SyncAll without batch mode", "deadlock", [](Kit&) { SyncAll(); }, 2, false);
  Probe("SyncAll in a plain kernel", "no synchronisation", [](Kit&) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    SyncAll();
  });
}
// clang-format on

template <int rows, bool in_order>
void Product(Kit& k) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  using Plain = MatmulType<TPosition::GM, CubeFormat::ND, float>;
  MatmulImpl<Plain, MatmulType<TPosition::GM, CubeFormat::ND, float, true>, Plain, Plain, CFG_MDL> cube;
  const optiling::TCubeTiling tiling = {16, 16, 16, 16, 16, false, {}, {}};
  cube.Init(&tiling, &k.pipe);
  cube.SetSingleShape(rows, 16, 16);
  if (!in_order) {
    cube.SetOrgShape(16, 16, 16);
  }
  cube.IterateAll<false>(k.shared, 0);
}

}  // namespace

int main() {
  ProbeLimits();
  ProbeTypes();
  ProbeMemory();
  ProbePipes();
  ProbeQueues();
  ProbeCores();
  Probe("product past its tiling", "larger than the cube's tiling", Product<17, true>);
  Probe("matrices' shape set last", "a product is empty", Product<16, false>);
}
