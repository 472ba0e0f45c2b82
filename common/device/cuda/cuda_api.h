// Every call that is made to CUDA, as one table. Nothing above it needs the toolkit, and the tests
// run all that against a strict implementation on the host.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "common/device/device.h"

namespace shardkeep {

// cudaStream_t, cudaEvent_t and CUmemGenericAllocationHandle.
using StreamHandle = void*;
using EventHandle = void*;
using MemoryHandle = uint64_t;

enum class EventKind { kPlain, kTiming, kInterprocess };

// The CUDA calls for one GPU, which each call makes the thread's current one. Each function is the
// CUDA call of its name. There is none that synchronises: poll an event instead.
class CudaApi {
 public:
  static constexpr size_t kIpcHandleBytes = 64;

  virtual ~CudaApi() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual absl::Status SetDevice() = 0;
  virtual absl::StatusOr<int64_t> MemGetFree() = 0;

  virtual absl::StatusOr<int64_t> MemGranularity() = 0;
  virtual absl::StatusOr<MemoryHandle> MemCreate(int64_t bytes) = 0;
  virtual absl::StatusOr<FileDescriptor> MemExport(MemoryHandle memory) = 0;
  virtual absl::StatusOr<MemoryHandle> MemImport(int descriptor) = 0;
  // These two also reserve and free the addresses.
  virtual absl::StatusOr<std::byte*> MemMap(MemoryHandle memory, int64_t bytes) = 0;
  virtual absl::Status MemUnmap(std::span<std::byte> mapped) = 0;
  virtual absl::Status MemSetAccess(std::span<std::byte> mapped) = 0;
  virtual absl::Status MemRelease(MemoryHandle memory) = 0;

  virtual absl::StatusOr<std::byte*> MallocAsync(int64_t bytes, StreamHandle stream) = 0;
  virtual absl::Status FreeAsync(std::byte* memory, StreamHandle stream) = 0;
  virtual absl::StatusOr<std::byte*> MallocHost(int64_t bytes) = 0;
  virtual absl::Status FreeHost(std::byte* memory) = 0;
  virtual absl::Status ZeroAsync(std::span<std::byte> memory, StreamHandle stream) = 0;
  virtual absl::Status MemcpyAsync(std::span<const std::byte> source, std::byte* target,
                                   StreamHandle stream) = 0;
  virtual absl::Status Memcpy2DAsync(const RowsTask& task, StreamHandle stream) = 0;

  // The stream has the highest priority, and is not ordered against the default stream.
  virtual absl::StatusOr<StreamHandle> StreamCreate() = 0;
  virtual absl::Status StreamDestroy(StreamHandle stream) = 0;
  virtual absl::Status StreamWaitEvent(StreamHandle stream, EventHandle event) = 0;

  virtual absl::StatusOr<EventHandle> EventCreate(EventKind kind) = 0;
  virtual absl::Status EventDestroy(EventHandle event) = 0;
  virtual absl::Status EventRecord(EventHandle event, StreamHandle stream) = 0;
  virtual absl::StatusOr<bool> EventQuery(EventHandle event) = 0;
  virtual absl::StatusOr<absl::Duration> EventElapsedTime(EventHandle start, EventHandle end) = 0;
  virtual absl::StatusOr<std::string> IpcGetEventHandle(EventHandle event) = 0;
  virtual absl::StatusOr<EventHandle> IpcOpenEventHandle(const std::string& handle) = 0;

  // The kernels of kernels.h. `scratch` is a FoldScratch that only this stream uses.
  virtual absl::Status Launch(std::span<const AccumulateTask> tasks, StreamHandle stream) = 0;
  virtual absl::Status Launch(std::span<const CastTask> tasks, StreamHandle stream) = 0;
  virtual absl::Status Launch(std::span<const SumTask> tasks, StreamHandle stream) = 0;
  virtual absl::Status Launch(std::span<const CompareTask> tasks, StreamHandle stream) = 0;
  virtual absl::Status Launch(std::span<const UpdateTask> tasks, StreamHandle stream) = 0;
  virtual absl::Status Launch(std::span<const FoldTask> tasks, std::byte* scratch,
                              StreamHandle stream) = 0;
  virtual absl::Status LaunchIdle(absl::Duration duration, StreamHandle stream) = 0;
  virtual absl::Status LaunchHostFunc(std::function<void()> work, StreamHandle stream) = 0;
};

// Opens a real GPU, or says why it cannot. OpenDevice explains the arguments.
absl::StatusOr<std::shared_ptr<CudaApi>> OpenGpu(int local_rank, const std::string& uuid);

}  // namespace shardkeep
