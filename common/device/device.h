#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"
#include "common/base/mapping.h"
#include "common/device/fences.h"
#include "common/device/stream.h"
#include "common/sharding/manifest.h"

namespace shardkeep {

// Owns a device's memory. Only streams and communicators may touch the bytes, and their work on it
// must have run before it is destroyed. It may outlive its device.
class Buffer {
 public:
  virtual ~Buffer() = default;

  virtual std::span<std::byte> bytes() const = 0;
  // Returns a descriptor, still owned here, by which another process can map a shared buffer.
  virtual int Export() const = 0;

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(bytes().data());
  }
};

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;          // Its index among the GPUs that this process sees.
  std::string uuid = {};  // Identifies a GPU in every process.
  // Whether the work of two processes runs side by side. On a GPU that takes MPS.
  bool shareable = true;
};

// The processor and memory that hold a model. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  virtual int64_t FreeBytes() const = 0;
  // A framework caches memory that it has freed. `release` makes it give that back, and is called
  // before this device reports that it is full. Null removes the callback.
  virtual void OnShortage(std::function<void()> release) = 0;
  // Returns the free bytes. If there are fewer than `wanted`, it first calls that callback.
  virtual int64_t MakeRoom(int64_t wanted) = 0;
  // Returns the first failure of any work so far. After one, work ends without having been done.
  virtual absl::Status Poll() const = 0;

  // Both give zeros, which on a CPU cost nothing until they are touched or committed.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateShared(int64_t bytes) = 0;
  virtual void Commit(std::span<std::byte> bytes) = 0;
  // Maps what another process allocated with this size, and exported.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Import(FileDescriptor descriptor, int64_t bytes,
                                                         Mapping::Access access) = 0;
  // Allocates host memory, pinned if there is a GPU, so that streams reach it without blocking. It
  // is not zeroed. A destroyed buffer's memory is cached for the next call of that size.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateStaging(int64_t bytes) = 0;
  // Frees that cache. This waits for the whole GPU, so no collective may be under way.
  virtual void ReleaseStaging() = 0;

  virtual std::unique_ptr<Stream> NewStream() = 0;
  // Wraps the stream on which a trainer computes: a cudaStream_t, or on a CPU the calling thread.
  virtual std::unique_ptr<Stream> BorrowStream(void* handle) = 0;

  // Both return null on a CPU, where a trainer's work is done before it sends a message about it.
  // Fences can be exported only if `exported` is set, and only another process can import them.
  virtual absl::StatusOr<std::unique_ptr<Fences>> NewFences(int count, bool exported) = 0;
  virtual absl::StatusOr<std::unique_ptr<Fences>> ImportFences(const std::string& exported) = 0;
};

// `name` is "cpu" or "cuda". The GPU is that with the `uuid` if one is given, and otherwise number
// `local_rank` modulo the number of GPUs.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& name, int local_rank,
                                                   const std::string& uuid = "");

}  // namespace shardkeep
