#pragma once

#include "common/device/device.h"

namespace shardkeep {

// The host's processor and memory.
class CpuDevice final : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  // What the system has available, or what this process's control group has left if that is less.
  int64_t FreeBytes() const override;
  void OnShortage(std::function<void()> /*release*/) override {}
  int64_t MakeRoom(int64_t /*wanted*/) override { return FreeBytes(); }
  absl::Status Poll() const override { return absl::OkStatus(); }
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateShared(int64_t bytes) override;
  void Commit(std::span<std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> Import(FileDescriptor descriptor, int64_t bytes,
                                                 Mapping::Access access) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateStaging(int64_t bytes) override {
    return Allocate(bytes);
  }
  void ReleaseStaging() override {}
  std::unique_ptr<Stream> NewStream() override;
  std::unique_ptr<Stream> BorrowStream(void* handle) override;
  absl::StatusOr<std::unique_ptr<Fences>> NewFences(int /*count*/, bool /*exported*/) override {
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<Fences>> ImportFences(const std::string& /*exported*/) override {
    return nullptr;
  }

 private:
  const DeviceInfo info_{};
};

}  // namespace shardkeep
