// CudaApi on a real GPU. The runtime is linked statically and finds the driver when it is first
// called, so a program with this in it starts on a machine that has none.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>

#include <mutex>
#include <tuple>

#include "absl/strings/escaping.h"
#include "common/base/clock.h"
#include "common/device/cuda/cuda_api.h"
#include "common/device/cuda/launch.h"

namespace shardkeep {
namespace {

absl::Status Check(cudaError_t error, absl::string_view call) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clear the error, or the next launch would report it.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat(call, " failed: ", cudaGetErrorString(error))};
}

// The driver's codes are the runtime's, where both have one.
absl::Status Check(CUresult result, absl::string_view call) {
  return Check(static_cast<cudaError_t>(result), call);
}

// Both make the GPU current first.
#define SK_CUDA(function, ...) \
  (SetDevice().ok() ? Check(function(__VA_ARGS__), #function) : SetDevice())
#define SK_DRIVER(function, ...) CallDriver<decltype(&function)>(#function, __VA_ARGS__)

cudaStream_t AsStream(StreamHandle stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t AsEvent(EventHandle event) { return static_cast<cudaEvent_t>(event); }
CUdeviceptr AsAddress(std::span<std::byte> bytes) {
  return reinterpret_cast<CUdeviceptr>(bytes.data());
}

static_assert(sizeof(cudaIpcEventHandle_t) == CudaApi::kIpcHandleBytes);

class RealApi final : public CudaApi {
 public:
  explicit RealApi(DeviceInfo info) : info_(std::move(info)) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = info_.index;
  }

  const DeviceInfo& info() const override { return info_; }

  absl::Status SetDevice() override {
    SK_RETURN_IF_ERROR(Check(cudaSetDevice(info_.index), "cudaSetDevice"));
    // Kernels are loaded only now, so that asking about a GPU does not make a context on it.
    std::call_once(loaded_, kernels::LoadAll);
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> MemGetFree() override {
    // The pool gives freed memory back by itself only when something synchronises.
    cudaMemPool_t pool = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaDeviceGetMemPool, &pool, info_.index));
    SK_RETURN_IF_ERROR(SK_CUDA(cudaMemPoolTrimTo, pool, 0));
    size_t free = 0;
    size_t total = 0;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaMemGetInfo, &free, &total));
    return static_cast<int64_t>(free);
  }

  absl::StatusOr<int64_t> MemGranularity() override {
    size_t bytes = 0;
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemGetAllocationGranularity, &bytes, &properties_,
                                 CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    return static_cast<int64_t>(bytes);
  }

  absl::StatusOr<MemoryHandle> MemCreate(int64_t bytes) override {
    CUmemGenericAllocationHandle memory = 0;
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemCreate, &memory, bytes, &properties_, 0));
    return memory;
  }

  absl::StatusOr<FileDescriptor> MemExport(MemoryHandle memory) override {
    int descriptor = -1;
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemExportToShareableHandle, &descriptor, memory,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    return FileDescriptor(descriptor);
  }

  absl::StatusOr<MemoryHandle> MemImport(int descriptor) override {
    CUmemGenericAllocationHandle memory = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the descriptor itself, not its address.
    void* const handle = reinterpret_cast<void*>(intptr_t{descriptor});
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemImportFromShareableHandle, &memory, handle,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    return memory;
  }

  absl::StatusOr<std::byte*> MemMap(MemoryHandle memory, int64_t bytes) override {
    CUdeviceptr address = 0;
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemAddressReserve, &address, bytes, 0, 0, 0));
    if (absl::Status status = SK_DRIVER(cuMemMap, address, bytes, 0, memory, 0); !status.ok()) {
      SK_DRIVER(cuMemAddressFree, address, bytes).IgnoreError();
      return status;
    }
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  absl::Status MemUnmap(std::span<std::byte> mapped) override {
    SK_RETURN_IF_ERROR(SK_DRIVER(cuMemUnmap, AsAddress(mapped), mapped.size()));
    return SK_DRIVER(cuMemAddressFree, AsAddress(mapped), mapped.size());
  }

  absl::Status MemSetAccess(std::span<std::byte> mapped) override {
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return SK_DRIVER(cuMemSetAccess, AsAddress(mapped), mapped.size(), &access, 1);
  }

  absl::Status MemRelease(MemoryHandle memory) override { return SK_DRIVER(cuMemRelease, memory); }

  absl::StatusOr<std::byte*> MallocAsync(int64_t bytes, StreamHandle stream) override {
    void* memory = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaMallocAsync, &memory, bytes, AsStream(stream)));
    return static_cast<std::byte*>(memory);
  }

  absl::Status FreeAsync(std::byte* memory, StreamHandle stream) override {
    return SK_CUDA(cudaFreeAsync, memory, AsStream(stream));
  }

  absl::StatusOr<std::byte*> MallocHost(int64_t bytes) override {
    void* memory = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaMallocHost, &memory, bytes));
    return static_cast<std::byte*>(memory);
  }

  absl::Status FreeHost(std::byte* memory) override { return SK_CUDA(cudaFreeHost, memory); }

  absl::Status ZeroAsync(std::span<std::byte> memory, StreamHandle stream) override {
    return SK_CUDA(cudaMemsetAsync, memory.data(), 0, memory.size(), AsStream(stream));
  }

  absl::Status MemcpyAsync(std::span<const std::byte> source, std::byte* target,
                           StreamHandle stream) override {
    return SK_CUDA(cudaMemcpyAsync, target, source.data(), source.size(), cudaMemcpyDefault,
                   AsStream(stream));
  }

  absl::Status Memcpy2DAsync(const RowsTask& task, StreamHandle stream) override {
    return SK_CUDA(cudaMemcpy2DAsync, task.target, task.target_pitch, task.source,
                   task.source_pitch, task.row_bytes, task.rows, cudaMemcpyDefault,
                   AsStream(stream));
  }

  absl::StatusOr<StreamHandle> StreamCreate() override {
    int least = 0;
    int greatest = 0;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaDeviceGetStreamPriorityRange, &least, &greatest));
    cudaStream_t stream = nullptr;
    SK_RETURN_IF_ERROR(
        SK_CUDA(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, greatest));
    return StreamHandle{stream};
  }

  absl::Status StreamDestroy(StreamHandle stream) override {
    return SK_CUDA(cudaStreamDestroy, AsStream(stream));
  }

  absl::Status StreamWaitEvent(StreamHandle stream, EventHandle event) override {
    return SK_CUDA(cudaStreamWaitEvent, AsStream(stream), AsEvent(event), 0);
  }

  absl::StatusOr<EventHandle> EventCreate(EventKind kind) override {
    unsigned flags = kind == EventKind::kTiming ? cudaEventDefault : cudaEventDisableTiming;
    if (kind == EventKind::kInterprocess) flags |= cudaEventInterprocess;
    cudaEvent_t event = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaEventCreateWithFlags, &event, flags));
    return EventHandle{event};
  }

  absl::Status EventDestroy(EventHandle event) override {
    return SK_CUDA(cudaEventDestroy, AsEvent(event));
  }

  absl::Status EventRecord(EventHandle event, StreamHandle stream) override {
    return SK_CUDA(cudaEventRecord, AsEvent(event), AsStream(stream));
  }

  absl::StatusOr<bool> EventQuery(EventHandle event) override {
    SK_RETURN_IF_ERROR(SetDevice());
    // Otherwise the query would fail, and spoil a graph that the trainer is capturing.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t result = cudaEventQuery(AsEvent(event));
    cudaThreadExchangeStreamCaptureMode(&mode);
    const absl::Status status = Check(result, "cudaEventQuery");
    if (result != cudaErrorNotReady) SK_RETURN_IF_ERROR(status);
    return result == cudaSuccess;
  }

  absl::StatusOr<absl::Duration> EventElapsedTime(EventHandle start, EventHandle end) override {
    float milliseconds = 0;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaEventElapsedTime, &milliseconds, AsEvent(start), AsEvent(end)));
    return absl::Milliseconds(milliseconds);
  }

  absl::StatusOr<std::string> IpcGetEventHandle(EventHandle event) override {
    cudaIpcEventHandle_t handle{};
    SK_RETURN_IF_ERROR(SK_CUDA(cudaIpcGetEventHandle, &handle, AsEvent(event)));
    return std::string(handle.reserved, sizeof handle);
  }

  absl::StatusOr<EventHandle> IpcOpenEventHandle(const std::string& bytes) override {
    cudaIpcEventHandle_t handle{};
    bytes.copy(handle.reserved, sizeof handle);
    cudaEvent_t event = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaIpcOpenEventHandle, &event, handle));
    return EventHandle{event};
  }

  absl::Status Launch(std::span<const AccumulateTask> tasks, StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, AsStream(stream)); });
  }

  absl::Status Launch(std::span<const CastTask> tasks, StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, AsStream(stream)); });
  }

  absl::Status Launch(std::span<const SumTask> tasks, StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, AsStream(stream)); });
  }

  absl::Status Launch(std::span<const CompareTask> tasks, StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, AsStream(stream)); });
  }

  absl::Status Launch(std::span<const UpdateTask> tasks, StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, AsStream(stream)); });
  }

  absl::Status Launch(std::span<const FoldTask> tasks, std::byte* scratch,
                      StreamHandle stream) override {
    return Launching([&] { kernels::Launch(tasks, scratch, AsStream(stream)); });
  }

  absl::Status LaunchIdle(absl::Duration duration, StreamHandle stream) override {
    return Launching(
        [&] { kernels::LaunchIdle(absl::ToInt64Nanoseconds(duration), AsStream(stream)); });
  }

  absl::Status LaunchHostFunc(std::function<void()> work, StreamHandle stream) override {
    using Work = std::function<void()>;
    const auto run = [](void* given) { (*std::unique_ptr<Work>(static_cast<Work*>(given)))(); };
    auto owned = std::make_unique<Work>(std::move(work));
    SK_RETURN_IF_ERROR(SK_CUDA(cudaLaunchHostFunc, AsStream(stream), run, owned.get()));
    std::ignore = owned.release();  // `run` frees it.
    return absl::OkStatus();
  }

 private:
  template <typename Call>
  absl::Status Launching(const Call& call) {
    SK_RETURN_IF_ERROR(SetDevice());
    call();
    return Check(cudaGetLastError(), "launching a kernel");
  }

  // These are rare enough to be looked up each time.
  template <typename Function, typename... Arguments>
  absl::Status CallDriver(const char* name, Arguments... arguments) {
    constexpr unsigned kVersion = 12000;
    void* function = nullptr;
    SK_RETURN_IF_ERROR(SK_CUDA(cudaGetDriverEntryPointByVersion, name, &function, kVersion,
                               cudaEnableDefault, nullptr));
    if (function == nullptr) return Refused("the driver lacks ", name, ". Install a newer one.");
    return Check(reinterpret_cast<Function>(function)(arguments...), name);
  }

  const DeviceInfo info_;
  CUmemAllocationProp properties_{};
  std::once_flag loaded_;
};

// After a client's fatal fault, MPS turns new clients away until all the old ones have exited. This
// asks the driver directly, since the runtime may keep the error of its first call for good. Other
// errors are left for the runtime to report.
absl::Status AwaitMpsServer() {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return absl::OkStatus();
  const auto initialize = reinterpret_cast<decltype(&cuInit)>(dlsym(driver, "cuInit"));
  const Deadline deadline(absl::Seconds(30));
  while (initialize != nullptr && initialize(0) == CUDA_ERROR_MPS_SERVER_NOT_READY) {
    if (deadline.passed()) {
      return Unavailable("the GPU's MPS server has accepted no client for ",
                         absl::FormatDuration(deadline.length()),
                         ", as happens after a fatal fault. End the processes that still use that ",
                         "GPU, or restart MPS.");
    }
    absl::SleepFor(absl::Milliseconds(250));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<CudaApi>> OpenGpu(int local_rank, const std::string& uuid) {
  SK_RETURN_IF_ERROR(AwaitMpsServer());
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess || count == 0) {
    return Refused("there is no GPU to use (", cudaGetErrorString(error), "). CUDA ",
                   CUDART_VERSION / 1000, " needs an NVIDIA GPU and its driver; without them, use ",
                   "--device cpu (SHARDKEEP_DEVICE=cpu).");
  }
  for (int index = 0; index < count; ++index) {
    if (uuid.empty() && index != local_rank % count) continue;
    cudaDeviceProp properties{};
    SK_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, index), "describing a GPU"));
    DeviceInfo info{DeviceKind::kCuda, index,
                    absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid})};
    if (!uuid.empty() && info.uuid != uuid) continue;
    if (properties.major < 8) {
      return Refused("GPU ", index, " (", properties.name,
                     ") is too old. Use one of compute capability 8.0 or later.");
    }
    int mps = 0;
    Check(cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, index), "").IgnoreError();
    info.shareable = mps != 0;
    return std::make_shared<RealApi>(std::move(info));
  }
  return Refused("this process cannot see its worker's GPU, ", uuid,
                 ". Give both the same CUDA_VISIBLE_DEVICES.");
}

}  // namespace shardkeep
