// The CPU's arithmetic, in vector instructions chosen at run time. The bits of a result depend
// neither on those instructions nor on where in a task an element lies.
#pragma once

#include <span>

#include "common/device/tasks.h"

namespace shardkeep {

void RunOnCpu(const AccumulateTask& task);
void RunOnCpu(const CastTask& task);
void RunOnCpu(const FoldTask& task);
void RunOnCpu(const UpdateTask& task);

// These two write long runs past the caches, which spares reading what they overwrite.
void CopyOnCpu(std::span<const std::byte> source, std::byte* target);
// target = sources[0] + sources[1] + ..., from left to right. The target may be one of them. The
// same pass runs `squares`, whose values lie in the target, in order.
void SumOnCpu(std::span<const float* const> sources, std::span<float> target,
              std::span<const FoldTask> squares = {});

}  // namespace shardkeep
