#pragma once

#include <memory>
#include <optional>

#include "client/connection.h"
#include "worker/device/handoff.h"
#include "worker/device/host_bridge.h"

namespace shardkeep {

// The trainer's side of a model's arena: its mapping, and the stream that works on it.
class TrainerArena {
 public:
  static absl::StatusOr<std::shared_ptr<TrainerArena>> Attach(
      std::shared_ptr<Connection> connection, const v1::Opened& opened, int64_t bytes,
      void* stream);
  TrainerArena(std::shared_ptr<Connection> connection, SharedArena shared, void* stream);

  std::span<std::byte> bytes() const { return shared_.buffer->bytes(); }
  Device& device() const { return connection_->device(); }

  void Write(std::vector<AccumulateTask> tasks) { stream_->Accumulate(std::move(tasks)); }
  void Copy(std::span<const std::byte> source, std::byte* target) { stream_->Copy(source, target); }
  absl::Status Download(std::span<const std::byte> source, std::byte* host) {
    return bridge_->Download(source, host);
  }
  // Marks the trainer's work so far, for the worker to wait for. Call it before telling the worker.
  void Publish(int fence);
  // Makes the trainer's later work wait, and counts that as the trainer's being blocked.
  void Follow(int fence);
  // The same for another of its streams.
  void FollowOn(int fence, void* stream) { shared_.fences->WaitOn(fence, stream); }

 private:
  const std::shared_ptr<Connection> connection_;
  const SharedArena shared_;
  std::optional<HostBridge> bridge_;
  std::unique_ptr<Stream> stream_;  // Destroyed first, which finishes the work on the memory.
};

}  // namespace shardkeep
