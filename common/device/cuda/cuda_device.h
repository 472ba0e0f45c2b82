#pragma once

#include "common/device/cuda/cuda_context.h"

namespace shardkeep {

// One GPU. It touches the GPU only when it is first used. Nothing here waits for the whole GPU,
// where a collective may be waiting for a peer.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(std::shared_ptr<CudaApi> api);

  // Makes this the thread's current GPU, for libraries that use that.
  absl::Status MakeCurrent() const { return context_->api().SetDevice(); }

  const DeviceInfo& info() const override { return context_->api().info(); }
  int64_t FreeBytes() const override;
  void OnShortage(std::function<void()> release) override;
  int64_t MakeRoom(int64_t wanted) override;
  absl::Status Poll() const override { return context_->failure(); }
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateShared(int64_t bytes) override;
  void Commit(std::span<std::byte> /*bytes*/) override {}
  absl::StatusOr<std::unique_ptr<Buffer>> Import(FileDescriptor descriptor, int64_t bytes,
                                                 Mapping::Access access) override;
  absl::StatusOr<std::unique_ptr<Buffer>> AllocateStaging(int64_t bytes) override;
  void ReleaseStaging() override;
  std::unique_ptr<Stream> NewStream() override;
  std::unique_ptr<Stream> BorrowStream(void* handle) override;
  absl::StatusOr<std::unique_ptr<Fences>> NewFences(int count, bool exported) override;
  absl::StatusOr<std::unique_ptr<Fences>> ImportFences(const std::string& exported) override;

 private:
  class Heap;

  void AskForMemory();
  // Calls `allocate`. If that finds no room, it asks for memory and calls it once more.
  template <typename Allocation>
  auto RetryOnShortage(const Allocation& allocate);

  const std::shared_ptr<CudaContext> context_;
  const std::shared_ptr<Heap> heap_;
  absl::Mutex mutex_;
  std::function<void()> release_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
