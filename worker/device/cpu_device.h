#pragma once

#include "worker/device/device.h"

namespace shardkeep {

// The host's processor and memory.
class CpuDevice final : public Device {
 public:
  // What the system has available, or what this process's control group has left if that is less.
  int64_t FreeBytes() const override;
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateShared(int64_t bytes) override;
  void Commit(std::span<std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> Import(FileDescriptor descriptor) override;
  std::unique_ptr<Stream> NewStream() override;
};

}  // namespace shardkeep
