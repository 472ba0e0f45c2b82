#pragma once

#include <optional>

#include "worker/base/reply.h"
#include "worker/step/generation_scope.h"

namespace shardkeep {

// The worker's end of its exchange with a trainer, for one model and one generation: the messages
// both ways, and the fences that order the two sides' work on a GPU.
class TrainerEndpoint {
 public:
  // `scope` must have its data plane.
  TrainerEndpoint(const WorkerOptions& options, GenerationScope& scope, Reply reply)
      : options_(options), scope_(scope), plane_(*scope.data_plane()), reply_(std::move(reply)) {}

  // Whether the trainer is in this process.
  bool embedded() const { return options_.backend.handoff != nullptr; }

  // A trainer may compute for any time, so this has no deadline by default. It fails when the
  // trainer dies or freezes, or the generation ends; `closed` then says why.
  absl::StatusOr<v1::TrainerMessage> Receive(
      absl::Duration timeout = absl::InfiniteDuration()) const {
    return scope_.requests.Pop(timeout);
  }
  absl::Status closed() const { return scope_.requests.closed(); }

  // Waits until the GPU has done what the trainer gave it before the fence.
  absl::Status AwaitFence(int fence) const;
  // Makes the first lane's later work wait for the fence. Only an embedded worker leaves that wait
  // to the stream, since its trainer cannot die without it.
  absl::Status FollowFence(int fence) const;

  void Send(v1::WorkerMessage message) const { reply_(std::move(message)); }
  void SendDone() const;
  void SendTracked(const TrackedState& tracked) const;
  // Records the fence behind the first lane's work, and then sends `message`.
  void SendBehindFence(int fence, v1::WorkerMessage message) const;
  // Sends `message` if a collective has succeeded, and otherwise halts the generation.
  Completion SendOnSuccess(std::optional<v1::WorkerMessage> message) const;
  // Work on another thread must send through a copy of this, as it may outlive this object.
  const Reply& reply() const { return reply_; }

 private:
  const WorkerOptions& options_;
  GenerationScope& scope_;
  DataPlane& plane_;
  const Reply reply_;
};

}  // namespace shardkeep
