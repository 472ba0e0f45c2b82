#include "worker/step_context.h"

#include "common/wire.h"
#include "worker/fence_wait.h"

namespace shardkeep {

absl::Status StepContext::AwaitTrainer(int fence) const {
  return AwaitFence(surroundings, store, fence, [this] { return term.requests.closed(); });
}

absl::Status StepContext::FollowTrainer(int fence) const {
  if (!on_gpu() || !embedded()) return AwaitTrainer(fence);
  store.shared().fences->Wait(fence, *generation.first_lane().stream);
  return absl::OkStatus();
}

void StepContext::ReplyBehindFence(int fence, v1::WorkerMessage message) const {
  store.shared().fences->Record(fence, *generation.first_lane().stream);
  reply(std::move(message));
}

absl::StatusOr<v1::Decision> StepContext::Poll(v1::Ballot ballot) const {
  SK_RETURN_IF_ERROR(generation.gatherer().Drain());
  Span unused;
  return generation.votes().Vote(std::move(ballot), unused);
}

absl::StatusOr<v1::Decision> StepContext::Agree(v1::Ballot ballot) const {
  SK_RETURN_IF_ERROR(generation.gatherer().Drain());
  Span unused;
  SK_ASSIGN_OR_RETURN(v1::Decision decision,
                      generation.part_votes().Vote(std::move(ballot), unused));
  if (decision.has_refusal()) return FromProto(decision.refusal());
  return decision;
}

Completion StepContext::ReplyOnSuccess(std::optional<v1::WorkerMessage> message) const {
  return [send = reply, &owner = term, message = std::move(message)](const absl::Status& status) {
    if (!status.ok()) return owner.Halt(status);
    if (message) send(*message);
  };
}

void StepContext::ReplyDone() const {
  v1::WorkerMessage message;
  message.mutable_done();
  reply(std::move(message));
}

void StepContext::ReplyTracked(const TrackedState& tracked) const {
  for (int index = 0; index < std::max(tracked.chunk_count(), 1); ++index) {
    v1::WorkerMessage message;
    *message.mutable_tracked() = tracked.ChunkAt(index);
    reply(std::move(message));
  }
}

v1::Ballot Claiming(std::string topic, std::string value, std::string remedy) {
  v1::Ballot ballot;
  v1::Claim& claim = *ballot.add_claims();
  claim.set_topic(std::move(topic));
  claim.set_value(std::move(value));
  claim.set_remedy(std::move(remedy));
  return ballot;
}

}  // namespace shardkeep
