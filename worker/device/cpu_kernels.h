// The CPU's arithmetic, in vector instructions chosen at run time. The bits of a result depend
// neither on those instructions nor on where in a task an element lies.
#pragma once

#include <span>

#include "worker/device/tasks.h"

namespace shardkeep {

void RunOnCpu(const AccumulateTask& task);
void RunOnCpu(const CastTask& task);
void RunOnCpu(const SumSquaresTask& task);
void RunOnCpu(const UpdateTask& task);

// target = sources[0] + sources[1] + ..., from left to right. The target may be one of them.
void SumOnCpu(std::span<const float* const> sources, float* target, int64_t count);

}  // namespace shardkeep
