#pragma once

#include <map>
#include <memory>
#include <optional>

#include "client/internal/connection.h"
#include "common/device/handoff.h"
#include "common/device/host_bridge.h"

namespace shardkeep {

// The trainer's side of a model's arena, the memory that it shares with its worker: the mapping,
// the stream that works on it, and on a GPU the fences, events that both sides can wait for.
class TrainerArena {
 public:
  static absl::StatusOr<std::shared_ptr<TrainerArena>> Attach(
      std::shared_ptr<Connection> connection, const v1::Opened& opened, void* stream);
  TrainerArena(std::shared_ptr<Connection> connection, SharedArena shared, void* stream);

  std::span<std::byte> bytes() const { return shared_.buffer->bytes(); }
  Device& device() const { return connection_->device(); }

  void Write(std::vector<AccumulateTask> tasks) { stream_->Accumulate(std::move(tasks)); }
  void Cast(std::vector<CastTask> tasks) { stream_->Cast(std::move(tasks)); }
  void Copy(std::span<const std::byte> source, std::byte* target) { stream_->Copy(source, target); }
  absl::Status Download(std::span<const std::byte> source, std::byte* host) {
    return bridge_->Download(source, host);
  }
  // Copies `source` to pinned host memory. A later call may reuse a result that was released.
  absl::StatusOr<std::shared_ptr<const void>> Spill(std::span<const std::byte> source);
  // Frees the copies that have been released, once the stream has finished with them.
  void ReleaseSpilled();

  // Whether the trainer's work has got as far as a fence that it has published.
  bool HasReached(int fence) const { return !shared_.fences || shared_.fences->Reached(fence); }
  // Records a fence behind the trainer's work so far. Do so before the worker is told of it.
  void Publish(int fence);
  // Makes the trainer's stream wait for a fence, and reports that as time for which it was blocked.
  void Follow(int fence);
  // Makes another of the trainer's streams wait for a fence.
  void FollowOn(int fence, void* stream) { shared_.fences->WaitOn(fence, stream); }

 private:
  const std::shared_ptr<Connection> connection_;
  const SharedArena shared_;
  std::optional<HostBridge> bridge_;
  using Spares = std::multimap<size_t, std::shared_ptr<Buffer>>;  // By size.
  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
  std::unique_ptr<Stream> stream_;  // Destroyed first, which finishes the work on the memory.
};

}  // namespace shardkeep
