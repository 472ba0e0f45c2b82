// Launches the kernels on the current GPU. Failures show in cudaGetLastError.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/device/tasks.h"

namespace shardkeep::kernels {

void Launch(std::span<const AccumulateTask> tasks, cudaStream_t stream);
void Launch(std::span<const CastTask> tasks, cudaStream_t stream);
void Launch(std::span<const SumTask> tasks, cudaStream_t stream);
void Launch(std::span<const CompareTask> tasks, cudaStream_t stream);
void Launch(std::span<const UpdateTask> tasks, cudaStream_t stream);
void Launch(std::span<const FoldTask> tasks, std::byte* scratch, cudaStream_t stream);
void LaunchIdle(int64_t nanoseconds, cudaStream_t stream);

// CUDA loads a kernel at its first launch, which may wait for the whole GPU, and so for a
// collective that waits for a peer. This loads them all now.
void LoadAll();

}  // namespace shardkeep::kernels
