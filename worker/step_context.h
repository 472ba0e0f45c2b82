#pragma once

#include <optional>

#include "worker/estate.h"
#include "worker/term.h"

namespace shardkeep {

// What a model's thread works with in one generation.
struct StepContext {
  bool on_gpu() const { return store.plan().device() != DeviceKind::kCpu; }
  Shard& shard() const { return *generation.holding().own; }
  bool embedded() const { return surroundings.options.backend.handoff != nullptr; }
  // Waits until the GPU has done what the trainer gave it before the fence.
  absl::Status AwaitTrainer(int fence) const;
  // Holds the first lane's later work back until then. Only an embedded worker leaves that to the
  // stream, since its trainer cannot die without it.
  absl::Status FollowTrainer(int fence) const;
  // Waits until the collectives so far have ended well on every member of the part. NCCL can give
  // one member garbage, and no error, when another fails.
  absl::Status Confirm() const { return Agree({}).status(); }
  // The same, with a vote that changes no state, and that must not be refused.
  absl::StatusOr<v1::Decision> Agree(v1::Ballot ballot) const;
  // Such a vote among all parts. The caller looks at its outcome.
  absl::StatusOr<v1::Decision> Poll(v1::Ballot ballot) const;
  // Sends `message` if the collective has succeeded, and otherwise halts the term.
  Completion ReplyOnSuccess(std::optional<v1::WorkerMessage> message) const;
  // Records the fence behind the first lane's work, and then sends `message`.
  void ReplyBehindFence(int fence, v1::WorkerMessage message) const;
  void ReplyDone() const;
  void ReplyTracked(const TrackedState& tracked) const;

  const Surroundings& surroundings;
  Estate& estate;
  Term& term;
  Generation& generation;
  ShardStore& store;
  Reply reply;
};

// A ballot that is refused unless all members claim this.
v1::Ballot Claiming(std::string topic, std::string value, std::string remedy);

}  // namespace shardkeep
