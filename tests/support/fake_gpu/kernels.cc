#include "tests/support/fake_gpu/kernels.h"

#include <algorithm>

#include "worker/device/cuda/kernels.h"

namespace shardkeep::fake {
namespace {

bool Holds(const Process& process, const AccumulateTask& task) {
  return process.Holds(task.target, task.count * 4) &&
         (task.addend == nullptr ||
          process.Holds(task.addend, task.count * SizeOf(task.addend_dtype)));
}

bool Holds(const Process& process, const CastTask& task) {
  return process.Holds(task.source, task.count * 4) && process.Holds(task.target, task.count * 2);
}

bool Holds(const Process& process, const CompareTask& task) {
  return process.Holds(task.first, task.count * 8) && process.Holds(task.second, task.count * 8) &&
         process.Holds(task.differs, 4);
}

bool Holds(const Process& process, const SumSquaresTask& task) {
  return process.Holds(task.values, task.count * 4) && process.Holds(task.result, 8);
}

bool Holds(const Process& process, const UpdateTask& task) {
  const auto holds = [&](const float* values) { return process.Holds(values, task.count * 4); };
  return process.Holds(task.weights, task.count * SizeOf(task.dtype)) && holds(task.gradient) &&
         (task.dtype == DType::kFloat32 || holds(task.master)) &&
         std::all_of(task.moments.begin(), task.moments.begin() + MomentsOf(task.rule), holds);
}

template <typename Task, typename Run>
Queue::Operation Checked(Process& process, std::span<const Task> given, const Run& run) {
  const auto check = [&process](std::span<const Task> tasks) {
    return Require(std::ranges::all_of(tasks, [&](const Task& t) { return Holds(process, t); }),
                   "a kernel may touch only memory that its process holds");
  };
  check(given);
  return [check, run, tasks = std::vector<Task>(given.begin(), given.end())](bool) {
    if (check(tasks)) run(std::span<const Task>(tasks));
    return true;
  };
}

// Blocks run in no particular order. Here it is backwards.
constexpr auto kElementwise = [](const auto& batch) {
  for (int block = batch.blocks(); block-- > 0;) {
    for (int thread = 0; thread < kernels::kThreads; ++thread) RunThread(batch, block, thread);
  }
};

void SumSquares(const kernels::Batch<SumSquaresTask>& batch) {
  Require(batch.blocks() <= kernels::kMaxBlocks, "the partial sums must fit the scratch");
  for (int task = 0; task < batch.count; ++task) *batch.slots[task].item.result = 0;
  for (int block = 0; block < batch.blocks(); ++block) {
    double& sum = *batch.slots[batch.ItemOf(block)].item.result;
    for (int thread = 0; thread < kernels::kThreads; ++thread)
      sum += RunThread(batch, block, thread);
  }
}

}  // namespace

Queue::Operation Kernel(Process& process, std::span<const AccumulateTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

Queue::Operation Kernel(Process& process, std::span<const CastTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

Queue::Operation Kernel(Process& process, std::span<const CompareTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, kElementwise); });
}

Queue::Operation Kernel(Process& process, std::span<const UpdateTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachUpdate(all, kElementwise); });
}

Queue::Operation Kernel(Process& process, std::span<const SumSquaresTask> tasks) {
  return Checked(process, tasks, [](auto all) { kernels::ForEachBatch(all, SumSquares); });
}

}  // namespace shardkeep::fake
