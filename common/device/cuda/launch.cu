#include "common/device/cuda/kernels.h"
#include "common/device/cuda/launch.h"

namespace shardkeep::kernels {
namespace {

constexpr int kWarp = 32;

template <typename Item>
__global__ void __launch_bounds__(kThreads) Elementwise(const __grid_constant__ Batch<Item> batch) {
  RunThread(batch, blockIdx.x, threadIdx.x);
}

// The result is in the warp's first thread.
__device__ double FoldOverWarp(const FoldTask& task, double value) {
  for (int gap = kWarp / 2; gap > 0; gap /= 2) {
    value = task.Combine(value, __shfl_down_sync(~0U, value, gap));
  }
  return value;
}

__global__ void __launch_bounds__(kThreads)
    Fold(const __grid_constant__ Batch<FoldTask> batch, FoldScratch* scratch) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ double of_warp[kWarps];
  __shared__ bool last;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;

  const FoldTask& own_task = batch.slots[batch.ItemOf(blockIdx.x)].item;
  const double own = FoldOverWarp(own_task, RunThread(batch, blockIdx.x, threadIdx.x));
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  if (threadIdx.x == 0) {
    double total = own_task.start();
    for (const double part : of_warp) total = own_task.Combine(total, part);
    scratch->partial[blockIdx.x] = total;
    __threadfence();
    // The count wraps to zero, ready for the next launch.
    last = atomicInc(&scratch->finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;

  for (int task = warp; task < batch.count; task += kWarps) {
    const FoldTask& item = batch.slots[task].item;
    double total = item.start();
    const int end = batch.first_block[task + 1];
    for (int block = batch.first_block[task] + lane; block < end; block += kWarp) {
      // This load bypasses the multiprocessor's own cache.
      total = item.Combine(total, __ldcg(&scratch->partial[block]));
    }
    total = FoldOverWarp(item, total);
    if (lane == 0) *item.result = total;
  }
}

__device__ int64_t Now() {
  int64_t nanoseconds = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__global__ void Idle(int64_t nanoseconds) {
  for (const int64_t start = Now(); Now() - start < nanoseconds;) __nanosleep(10'000);
}

struct LaunchElementwise {
  template <typename Item>
  void operator()(const Batch<Item>& batch) const {
    Elementwise<<<batch.blocks(), kThreads, 0, stream>>>(batch);
  }

  cudaStream_t stream;
};

template <typename... Kernels>
void Load(Kernels*... kernels) {
  cudaFuncAttributes attributes{};
  (cudaFuncGetAttributes(&attributes, kernels), ...);
}

template <typename Chosen>
void LoadUpdatesOf() {
  Load(Elementwise<UpdateItem<Chosen, float>>, Elementwise<UpdateItem<Chosen, BFloat16>>,
       Elementwise<UpdateItem<Chosen, Float16>>);
}

template <typename... Chosen>
void LoadUpdates(std::type_identity<std::variant<Chosen...>> /*rules*/) {
  (LoadUpdatesOf<Chosen>(), ...);
}

}  // namespace

void Launch(std::span<const AccumulateTask> tasks, cudaStream_t stream) {
  ForEachBatch(tasks, LaunchElementwise{stream});
}

void Launch(std::span<const CastTask> tasks, cudaStream_t stream) {
  ForEachBatch(tasks, LaunchElementwise{stream});
}

void Launch(std::span<const SumTask> tasks, cudaStream_t stream) {
  ForEachBatch(tasks, LaunchElementwise{stream});
}

void Launch(std::span<const CompareTask> tasks, cudaStream_t stream) {
  ForEachBatch(tasks, LaunchElementwise{stream});
}

void Launch(std::span<const UpdateTask> tasks, cudaStream_t stream) {
  ForEachUpdate(tasks, LaunchElementwise{stream});
}

void Launch(std::span<const FoldTask> tasks, std::byte* scratch, cudaStream_t stream) {
  ForEachBatch(tasks, [&](const Batch<FoldTask>& batch) {
    Fold<<<batch.blocks(), kThreads, 0, stream>>>(batch, reinterpret_cast<FoldScratch*>(scratch));
  });
}

void LaunchIdle(int64_t nanoseconds, cudaStream_t stream) {
  Idle<<<1, 1, 0, stream>>>(nanoseconds);
}

void LoadAll() {
  Load(Elementwise<AccumulateTask>, Elementwise<CastTask>, Elementwise<SumTask>,
       Elementwise<CompareTask>, Fold, Idle);
  LoadUpdates(std::type_identity<Rule>());
}

}  // namespace shardkeep::kernels
