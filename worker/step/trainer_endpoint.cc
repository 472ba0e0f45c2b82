#include "worker/step/trainer_endpoint.h"

#include "worker/state/fence_wait.h"

namespace shardkeep {

absl::Status TrainerEndpoint::AwaitFence(int fence) const {
  return shardkeep::AwaitFence(options_, plane_.store(), fence, [this] { return closed(); });
}

absl::Status TrainerEndpoint::FollowFence(int fence) const {
  if (!plane_.on_gpu() || !embedded()) return AwaitFence(fence);
  plane_.store().shared().fences->Wait(fence, *plane_.first_lane().stream);
  return absl::OkStatus();
}

void TrainerEndpoint::SendBehindFence(int fence, v1::WorkerMessage message) const {
  plane_.store().shared().fences->Record(fence, *plane_.first_lane().stream);
  Send(std::move(message));
}

Completion TrainerEndpoint::SendOnSuccess(std::optional<v1::WorkerMessage> message) const {
  return [send = reply_, &scope = scope_, reply = std::move(message)](const absl::Status& status) {
    if (!status.ok()) return scope.Halt(status);
    if (reply) send(*reply);
  };
}

void TrainerEndpoint::SendDone() const {
  v1::WorkerMessage message;
  message.mutable_done();
  Send(std::move(message));
}

void TrainerEndpoint::SendTracked(const TrackedState& tracked) const {
  for (int index = 0; index < std::max(tracked.chunk_count(), 1); ++index) {
    v1::WorkerMessage message;
    *message.mutable_tracked() = tracked.ChunkAt(index);
    Send(std::move(message));
  }
}

}  // namespace shardkeep
