#pragma once

#include <memory>
#include <span>

#include "common/device/device.h"

namespace shardkeep {

// Copies between a device and ordinary host memory, behind the work of a stream, and waits for it.
// That is slow on a GPU, and so is no part of an ordinary step. Not thread-safe.
class HostBridge {
 public:
  static absl::StatusOr<HostBridge> Create(Device& device, Stream& stream);

  absl::Status Download(std::span<const std::byte> source, std::byte* host);
  absl::Status Upload(std::span<const std::byte> host, std::byte* target);

 private:
  HostBridge(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  Device& device_;
  Stream& stream_;
  std::unique_ptr<Buffer> staging_;  // Null on a CPU.
};

}  // namespace shardkeep
