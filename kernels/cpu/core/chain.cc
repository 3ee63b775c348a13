#include "core/chain.h"

#include <algorithm>
#include <memory>
#include <sstream>

#include "core/steps.h"
#include "core/team.h"

namespace moe_fuse {
namespace {

using Buffer = std::shared_ptr<std::vector<CacheLine>>;

// Kept between runs, as scratch is. A buffer that only the pool holds is free.
class Pool {
 public:
  Buffer Take(int64_t bytes) {
    const size_t lines = std::max<int64_t>(1, CeilDiv(bytes, sizeof(CacheLine)));
    const auto is_free = [](const Buffer& buffer) { return buffer.use_count() == 1; };
    const auto fits = [&](const Buffer& buffer) { return is_free(buffer) && buffer->size() >= lines; };
    if (const auto found = std::ranges::find_if(buffers_, fits); found != buffers_.end()) return *found;
    if (const auto small = std::ranges::find_if(buffers_, is_free); small != buffers_.end()) buffers_.erase(small);
    const auto larger = std::ranges::find_if(buffers_, [&](const Buffer& buffer) { return buffer->size() > lines; });
    return *buffers_.insert(larger, std::make_shared<std::vector<CacheLine>>(lines));
  }

 private:
  std::vector<Buffer> buffers_;  // smallest first
};

struct Value {
  Tensor tensor;
  Buffer buffer;  // null for the host's memory
};

struct Step {
  Node run;  // empty for a Reshape, which copies nothing
  bool allows_zero = false;
  std::vector<int> inputs, outputs;
};

struct Program {
  int inputs, outputs, values;
  std::vector<Step> steps;
};

// One run of a chain. To each step in turn, it is the host.
class Execution final : public Host {
 public:
  Execution(const Program& program, Host& host, Pool& pool)
      : program_(program), host_(host), pool_(pool), values_(program.values - program.inputs) {}

  void Run() {
    team_.Lead(host_, [&] {
      for (const Step& step : program_.steps) {
        step_ = &step;
        step.run ? step.run(*this) : Reshape();
        // Only now, since a result may take the slot of a value that the step read.
        for (auto& [number, value] : results_) values_[number - program_.inputs] = std::move(value);
        results_.clear();
      }
    });
  }

  Tensor Input(int index) const override {
    const int number = index < std::ssize(step_->inputs) ? step_->inputs[index] : -1;
    if (number < 0) return {};
    return number < program_.inputs ? host_.Input(number) : values_[number - program_.inputs].tensor;
  }

  void* Output(int index, Type type, const Shape& shape) override {
    const int number = index < std::ssize(step_->outputs) ? step_->outputs[index] : -1;
    Require(number >= 0, "an output is missing");
    if (number < program_.inputs) {
      const Tensor cache = host_.Input(number);
      RequireTensor("a cache that is written in place", cache, type, shape);
      return const_cast<void*>(cache.data);
    }
    const Buffer buffer = IsOutput(number) ? nullptr : pool_.Take(Elements(shape) * SizeOf(type));
    void* data = buffer ? buffer->data() : host_.Output(number - program_.inputs, type, shape);
    results_.push_back({number, {{type, shape, data}, buffer}});
    return data;
  }

  int Threads() const override { return host_.Threads(); }
  void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) override { team_.ParallelFor(count, task); }

 private:
  bool IsOutput(int number) const { return number < program_.inputs + program_.outputs; }

  void Reshape() {
    const Tensor data = Input(0);
    RequireTensor("data", data, Type::kFloat32, data.shape);
    const Shape shape = Reshaped(data.shape, Input(1), step_->allows_zero);
    const int from = step_->inputs[0], to = step_->outputs[0];
    if (IsOutput(to)) {
      std::copy_n(data.As<float>(), Elements(shape), static_cast<float*>(Output(0, data.type, shape)));
    } else {
      const Buffer buffer = from < program_.inputs ? nullptr : values_[from - program_.inputs].buffer;
      results_.push_back({to, {{data.type, shape, data.data}, buffer}});
    }
  }

  const Program& program_;
  Host& host_;
  Pool& pool_;
  Team team_;
  const Step* step_ = nullptr;
  std::vector<Value> values_;
  std::vector<std::pair<int, Value>> results_;
};

template <class T>
T Needed(const FindAttribute& find, const char* name) {
  const std::optional<Attribute> found = find(name);
  if (!found || !std::holds_alternative<T>(*found)) throw NodeError(std::string(name) + " is missing");
  return std::get<T>(*found);
}

int Count(const FindAttribute& find, const char* name) {
  const auto count = Needed<int64_t>(find, name);
  RequireExtent(name, count);
  return static_cast<int>(count);
}

std::vector<int> Numbers(const FindAttribute& find, const char* name) {
  std::istringstream text(Needed<std::string>(find, name));
  std::vector<int> numbers;
  for (int number; text >> number;) numbers.push_back(number);
  Require(!numbers.empty() && std::ranges::max(numbers) < kMaxExtent, "a step's values are malformed");
  return numbers;
}

Step MakeStep(const FindAttribute& find, int inputs, const Level& level) {
  const auto op = Needed<std::string>(find, "op");
  Step step = {{}, false, Numbers(find, "inputs"), Numbers(find, "outputs")};
  const auto written = step.outputs.begin() + (op == "CachedAttention" ? 1 : step.outputs.size());
  Require(*std::min_element(step.outputs.begin(), written) >= inputs, "a step overwrites an input");
  if (op == "Reshape") {
    step.allows_zero = find("allowzero") == Attribute(int64_t{1});
  } else if (op == "Add" || op == "Mul") {
    step.run = [&level, multiplies = op == "Mul"](Host& host) { AddOrMultiply(multiplies, level, host); };
  } else if (op == "RmsNorm") {
    step.run = [&level, epsilon = Needed<float>(find, "epsilon")](Host& host) { RmsNorm(epsilon, level, host); };
  } else {
    step.run = MakeNode(op, find, level);
  }
  return step;
}

}  // namespace

Node MakeChain(const FindAttribute& find, const Level& level) {
  Program program = {Count(find, "input_count"), Count(find, "output_count"), 0, {}};
  program.values = program.inputs + program.outputs;
  for (int i = 0, count = Count(find, "steps"); i < count; ++i) {
    const auto own = [&](const char* name) { return find((std::to_string(i) + "." + name).c_str()); };
    const Step& step = program.steps.emplace_back(MakeStep(own, program.inputs, level));
    program.values = std::max({program.values, std::ranges::max(step.inputs) + 1, std::ranges::max(step.outputs) + 1});
  }
  return [program = std::move(program)](Host& host) {
    thread_local Pool pool;
    Execution(program, host, pool).Run();
  };
}

}  // namespace moe_fuse
