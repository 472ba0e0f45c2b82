#include "worker/step_context.h"

#include "common/wire.h"
#include "worker/fence_wait.h"

namespace shardkeep {

absl::Status StepContext::AwaitTrainer(int fence) const {
  return AwaitFence(surroundings, store, fence, [this] { return requests.closed(); });
}

absl::Status StepContext::Confirm(v1::Ballot ballot) const {
  SK_RETURN_IF_ERROR(generation.gatherer().Drain());
  Span unused;
  SK_ASSIGN_OR_RETURN(const auto decision, generation.votes().Vote(std::move(ballot), unused));
  return decision.has_refusal() ? FromProto(decision.refusal()) : absl::OkStatus();
}

Completion StepContext::ReplyOnSuccess(std::optional<v1::WorkerMessage> message) const {
  return [send = reply, fail = on_fault, message = std::move(message)](const absl::Status& status) {
    if (!status.ok()) return fail(status);
    if (message) send(*message);
  };
}

void StepContext::ReplyDone() const {
  v1::WorkerMessage message;
  message.mutable_done();
  reply(std::move(message));
}

}  // namespace shardkeep
