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
__device__ double SumOverWarp(double value) {
  for (int gap = kWarp / 2; gap > 0; gap /= 2) value += __shfl_down_sync(~0U, value, gap);
  return value;
}

__global__ void __launch_bounds__(kThreads)
    SumSquares(const __grid_constant__ Batch<SumSquaresTask> batch, SquaresScratch* scratch) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ double of_warp[kWarps];
  __shared__ bool last;
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;

  const double own = SumOverWarp(RunThread(batch, blockIdx.x, threadIdx.x));
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  if (threadIdx.x == 0) {
    double sum = 0;
    for (const double part : of_warp) sum += part;
    scratch->partial[blockIdx.x] = sum;
    __threadfence();
    // The count wraps to zero, ready for the next launch.
    last = atomicInc(&scratch->finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;

  for (int task = warp; task < batch.count; task += kWarps) {
    double sum = 0;
    const int end = batch.first_block[task + 1];
    for (int block = batch.first_block[task] + lane; block < end; block += kWarp) {
      sum += __ldcg(&scratch->partial[block]);  // This bypasses the multiprocessor's own cache.
    }
    sum = SumOverWarp(sum);
    if (lane == 0) *batch.slots[task].item.result = sum;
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

void Launch(std::span<const SumSquaresTask> tasks, std::byte* scratch, cudaStream_t stream) {
  ForEachBatch(tasks, [&](const Batch<SumSquaresTask>& batch) {
    SumSquares<<<batch.blocks(), kThreads, 0, stream>>>(batch,
                                                        reinterpret_cast<SquaresScratch*>(scratch));
  });
}

void LaunchIdle(int64_t nanoseconds, cudaStream_t stream) {
  Idle<<<1, 1, 0, stream>>>(nanoseconds);
}

void LoadAll() {
  Load(Elementwise<AccumulateTask>, Elementwise<CastTask>, Elementwise<SumTask>,
       Elementwise<CompareTask>, SumSquares, Idle);
  LoadUpdates(std::type_identity<Rule>());
}

}  // namespace shardkeep::kernels
