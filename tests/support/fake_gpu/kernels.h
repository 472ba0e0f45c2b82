// Runs the kernels' own code on the host, one thread after another. Each function returns the work
// of a launch, and checks, both now and when that runs, that the process holds the memory.
#pragma once

#include "tests/support/fake_gpu/world.h"

namespace shardkeep::fake {

std::function<void()> Kernel(Process& process, std::span<const AccumulateTask> tasks);
std::function<void()> Kernel(Process& process, std::span<const CastTask> tasks);
std::function<void()> Kernel(Process& process, std::span<const SumTask> tasks);
std::function<void()> Kernel(Process& process, std::span<const CompareTask> tasks);
std::function<void()> Kernel(Process& process, std::span<const UpdateTask> tasks);
std::function<void()> Kernel(Process& process, std::span<const FoldTask> tasks);

}  // namespace shardkeep::fake
