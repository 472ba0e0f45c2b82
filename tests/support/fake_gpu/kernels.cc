#include "tests/support/fake_gpu/kernels.h"

#include <algorithm>

#include "common/device/cuda/kernels.h"

namespace shardkeep::fake {
namespace {

// Turns a task's pointers into those that the host can follow.
class Resolver {
 public:
  explicit Resolver(const Process& process) : process_(process) {}

  bool complete() const { return complete_; }

  void operator()(AccumulateTask& task) {
    Follow(task.target, task.count * 4);
    if (task.addend != nullptr) Follow(task.addend, task.count * SizeOf(task.addend_dtype));
  }
  void operator()(CastTask& task) {
    if (task.source != nullptr) Follow(task.source, task.count * SizeOf(task.source_dtype));
    Follow(task.target, task.count * 2);
  }
  void operator()(SumTask& task) {
    Follow(task.addends, task.parts * task.count * SizeOf(task.dtype));
    Follow(task.target, task.count * 4);
  }
  void operator()(CompareTask& task) {
    Follow(task.first, task.count * 8);
    Follow(task.second, task.count * 8);
    Follow(task.differs, 4);
  }
  void operator()(FoldTask& task) {
    Follow(task.values, task.count * 4);
    Follow(task.result, 8);
  }
  void operator()(UpdateTask& task) {
    Follow(task.weights, task.count * SizeOf(task.dtype));
    Follow(task.gradient, task.count * 4);
    if (task.dtype != DType::kFloat32) Follow(task.master, task.count * 4);
    for (int m = 0; m < MomentsOf(task.rule); ++m) Follow(task.moments[m], task.count * 4);
  }

 private:
  template <typename T>
  void Follow(T*& pointer, int64_t bytes) {
    pointer = reinterpret_cast<T*>(process_.Resolve(pointer, bytes));
    complete_ = complete_ && (pointer != nullptr || bytes == 0);
  }

  const Process& process_;
  bool complete_ = true;
};

template <typename Task>
bool Resolve(const Process& process, std::vector<Task>& tasks) {
  Resolver resolver(process);
  for (Task& task : tasks) resolver(task);
  return Require(resolver.complete(), "a kernel may touch only memory that its process holds");
}

template <typename Task, typename Run>
std::function<void()> Checked(Process& process, std::span<const Task> given, const Run& run) {
  std::vector<Task> now(given.begin(), given.end());
  Resolve(process, now);
  return [&process, run, tasks = std::vector<Task>(given.begin(), given.end())]() mutable {
    if (Resolve(process, tasks)) run(std::span<const Task>(tasks));
  };
}

// Blocks run in no particular order. Here it is backwards.
constexpr auto kElementwise = [](const auto& batch) {
  for (int block = batch.blocks(); block-- > 0;) {
    for (int thread = 0; thread < kernels::kThreads; ++thread) RunThread(batch, block, thread);
  }
};

void Fold(const kernels::Batch<FoldTask>& batch) {
  Require(batch.blocks() <= kernels::kMaxBlocks, "the partial sums must fit the scratch");
  for (int task = 0; task < batch.count; ++task) {
    *batch.slots[task].item.result = batch.slots[task].item.start();
  }
  for (int block = 0; block < batch.blocks(); ++block) {
    const FoldTask& task = batch.slots[batch.ItemOf(block)].item;
    for (int thread = 0; thread < kernels::kThreads; ++thread) {
      *task.result = task.Combine(*task.result, RunThread(batch, block, thread));
    }
  }
}

}  // namespace

std::function<void()> Kernel(Process& process, std::span<const AccumulateTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

std::function<void()> Kernel(Process& process, std::span<const CastTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

std::function<void()> Kernel(Process& process, std::span<const SumTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

std::function<void()> Kernel(Process& process, std::span<const CompareTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

std::function<void()> Kernel(Process& process, std::span<const UpdateTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachUpdate(all, kElementwise); });
}

std::function<void()> Kernel(Process& process, std::span<const FoldTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, Fold); });
}

}  // namespace shardkeep::fake
