// Runs nodes on the kernels without onnxruntime, so that they can be sanitised, emulated and cross-compiled.
//
// usage: driver THREADS CALLERS < nodes > results     (tests/kernels/drivers.py has both formats)
// Each node runs on CALLERS threads at once, which must all get the same bits. With no arguments, lists the levels.
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <numeric>
#include <sstream>
#include <thread>

#include "core/node.h"

namespace moe_fuse {
namespace {

// Its memory is of the exact size, so that AddressSanitizer sees any step beyond it.
struct OwnedTensor : Tensor {
  size_t bytes = 0;
  std::shared_ptr<char> memory;

  OwnedTensor() = default;
  OwnedTensor(Type type, const Shape& shape) : Tensor{type, shape} {
    constexpr std::align_val_t kAlignment{64};
    bytes = std::accumulate(shape.begin(), shape.end(), SizeOf(type), std::multiplies());
    memory.reset(static_cast<char*>(operator new(bytes, kAlignment)), [](char* p) { operator delete(p, kAlignment); });
    data = std::memset(memory.get(), 0xFF, bytes);  // NaN or -1, wherever a kernel forgets to write
  }
};

template <class Task>
void OnThreads(int count, Task task) {
  std::vector<std::jthread> others;
  for (int i = 1; i < count; ++i) others.emplace_back(task, i);
  task(0);
}

class TestHost final : public Host {
 public:
  TestHost(const std::map<int, OwnedTensor>& inputs, int threads) : inputs_(inputs), threads_(threads) {}

  Tensor Input(int index) const override { return inputs_.contains(index) ? Tensor(inputs_.at(index)) : Tensor{}; }
  void* Output(int index, Type type, const Shape& shape) override {
    return (outputs[index] = OwnedTensor(type, shape)).memory.get();
  }
  int Threads() const override { return threads_; }
  void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) override {
    OnThreads(threads_, [&](int thread) {
      for (int64_t i = thread; i < count; i += threads_) task(i);
    });
  }

  std::map<int, OwnedTensor> outputs;

 private:
  const std::map<int, OwnedTensor>& inputs_;
  int threads_;
};

template <class T>
T Read() {
  T value;
  std::cin >> value;
  return value;
}

std::map<std::string, Attribute> ReadAttributes() {
  std::map<std::string, Attribute> attributes;
  for (int left = Read<int>(); left > 0; --left) {
    const std::string name = Read<std::string>(), kind = Read<std::string>(), text = Read<std::string>();
    attributes[name] = kind == "int" ? Attribute(std::stol(text)) : kind == "float" ? Attribute(std::stof(text)) : text;
  }
  return attributes;
}

std::map<int, OwnedTensor> ReadInputs() {
  std::map<int, OwnedTensor> inputs;
  for (int left = Read<int>(); left > 0; --left) {
    const int index = Read<int>(), type = Read<int>();
    Shape shape;
    for (int axes = Read<int>(); axes > 0; --axes) shape.push_back(Read<int64_t>());
    const OwnedTensor& input = inputs[index] = OwnedTensor(static_cast<Type>(type), shape);
    std::cin.ignore().read(input.memory.get(), input.bytes);
  }
  return inputs;
}

std::string Describe(const std::map<int, OwnedTensor>& outputs) {
  std::ostringstream text;
  text << outputs.size() << "\n";
  for (const auto& [index, output] : outputs) {
    text << static_cast<int>(output.type);
    for (const int64_t extent : output.shape) text << " " << extent;
    (text << "\n").write(output.memory.get(), output.bytes);
  }
  return text.str();
}

int RunNodes(int threads, int callers) {
  for (std::string name; std::cin >> name;) {
    const auto attributes = ReadAttributes();
    const auto inputs = ReadInputs();
    const auto find = [&](const char* key) {
      return attributes.contains(key) ? std::optional(attributes.at(key)) : std::nullopt;
    };
    std::vector<std::string> results(callers);
    try {
      const Node node = MakeNode(name, find, ChooseLevel());
      OnThreads(callers, [&](int caller) {
        TestHost host(inputs, threads);
        node(host);
        results[caller] = Describe(host.outputs);
      });
    } catch (const NodeError& error) {
      results[0] = std::string("error ") + error.what() + "\n";
    }
    if (results != std::vector(callers, results[0])) {
      std::cerr << "the callers' results differ\n";
      return 1;
    }
    std::cout << results[0];
  }
  return 0;
}

}  // namespace
}  // namespace moe_fuse

int main(int count, char** arguments) {
  if (count == 3) return moe_fuse::RunNodes(std::stoi(arguments[1]), std::stoi(arguments[2]));
  for (const moe_fuse::Level* level : moe_fuse::SupportedLevels()) std::cout << level->name << "\n";
}
