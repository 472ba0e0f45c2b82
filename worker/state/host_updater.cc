#include "worker/state/host_updater.h"

#include <algorithm>

#include "common/base/resources.h"

namespace shardkeep {
namespace {

// Up to eight ranks share a host, and their trainers need most of its cores.
int ChooseThreads() { return std::clamp(AvailableCores() / 12, 2, 12); }

UpdateTask PartOf(UpdateTask task, int64_t start, int64_t count) {
  const auto advance = [&](auto*& values) {
    if (values != nullptr) values += start;
  };
  task.count = count;
  task.weights = static_cast<std::byte*>(task.weights) + start * SizeOf(task.dtype);
  advance(task.gradient);
  advance(task.master);
  std::ranges::for_each(task.moments, advance);
  return task;
}

}  // namespace

HostUpdater::HostUpdater() : threads_(ChooseThreads()) {}

void HostUpdater::Run(const std::vector<UpdateTask>& tasks) {
  constexpr int64_t kPartElements = 1 << 14;
  std::vector<std::vector<UpdateTask>> parts(threads_.size());
  int64_t total = 0;
  for (const UpdateTask& task : tasks) total += task.count;
  // Each thread gets one stretch of the elements.
  const int64_t share = (total / std::ssize(parts) / kPartElements + 1) * kPartElements;
  int64_t done = 0;
  for (const UpdateTask& task : tasks) {
    for (int64_t start = 0; start < task.count;) {
      const int64_t count = std::min(task.count - start, share - done % share);
      parts[done / share].push_back(PartOf(task, start, count));
      start += count;
      done += count;
    }
  }
  for (size_t i = 0; i < parts.size(); ++i) threads_[i].Update(std::move(parts[i]));
  for (CpuStream& thread : threads_) thread.Drain();
}

}  // namespace shardkeep
