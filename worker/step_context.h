#pragma once

#include <optional>

#include "common/mailbox.h"
#include "worker/attendance.h"
#include "worker/generation.h"

namespace shardkeep {

// What a model's thread works with.
struct StepContext {
  bool on_gpu() const { return store.plan().device() != DeviceKind::kCpu; }
  // Waits until the GPU has done what the trainer gave it before the fence.
  absl::Status AwaitTrainer(int fence) const;
  // Waits until the collectives so far have ended well on every member. NCCL can give one member
  // garbage, and no error, when another fails. Fails too if the ballots' claims differ.
  absl::Status Confirm(v1::Ballot ballot = {}) const;
  // Sends `message` if the collective has succeeded.
  Completion ReplyOnSuccess(std::optional<v1::WorkerMessage> message) const;
  void ReplyDone() const;

  const Surroundings& surroundings;
  ShardStore& store;
  Generation& generation;
  Attendance& attendance;
  Mailbox<v1::TrainerMessage>& requests;
  Reply reply;
  // Told, on another thread, of a collective that has failed in the background.
  std::function<void(const absl::Status&)> on_fault;
};

}  // namespace shardkeep
