#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/file_descriptor.h"
#include "worker/device/stream.h"

namespace shardkeep {

// Owns a device's memory. Only streams and communicators may touch the bytes.
class Buffer {
 public:
  virtual ~Buffer() = default;

  virtual std::span<std::byte> bytes() const = 0;
  // For memory from AllocateShared: a descriptor, still owned here, that another process can map.
  virtual int Export() const = 0;

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(bytes().data());
  }
};

// The processor and memory that hold a model. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual int64_t FreeBytes() const = 0;

  // Both give zeros, which may cost nothing until they are touched or committed.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Buffer>> AllocateShared(int64_t bytes) = 0;
  virtual void Commit(std::span<std::byte> bytes) = 0;
  // Maps what another process exported, for reading.
  virtual absl::StatusOr<std::unique_ptr<Buffer>> Import(FileDescriptor descriptor) = 0;

  virtual std::unique_ptr<Stream> NewStream() = 0;
};

// `kind` is the value of --device.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& kind);

}  // namespace shardkeep
