#include "worker/service/trainer_attachment.h"

#include "common/sharding/wire.h"

namespace shardkeep {

TrainerAttachment::Action TrainerAttachment::Handle(Event event) {
  const Action action = machine_.Handle(event);
  state_ = machine_.state();
  if (action != Action::kSendDismissed && action != Action::kRefuseOpen) return action;
  v1::WorkerMessage message;
  if (action == Action::kSendDismissed) {
    message.mutable_resumed()->set_dismissed(true);
  } else {
    *message.mutable_failed() = ToProto(Aborted("this member has left the job."));
  }
  reply_(std::move(message));
  return action;
}

void TrainerAttachment::Attach(Reply reply, bool inherits) {
  // The scope must be destroyed after the lock is released, since its last work takes the lock.
  std::shared_ptr<GenerationScope> scope;
  const absl::MutexLock lock(&mutex_);
  reply_ = std::move(reply);
  awaited_.mutable_open();
  if (Handle(inherits ? Event::kOpenRunning : Event::kOpenNew) != Action::kRepeatRequest) return;
  if ((scope = scope_.lock())) scope->requests.Push(awaited_);
}

bool TrainerAttachment::Detach() {
  const absl::MutexLock lock(&mutex_);
  reply_ = nullptr;
  return Handle(Event::kDetach) == Action::kHalt;
}

Reply TrainerAttachment::Connect(const std::shared_ptr<GenerationScope>& scope) {
  const absl::MutexLock lock(&mutex_);
  scope_ = scope;
  if (Handle(Event::kGenerationBegan) == Action::kRepeatRequest) scope->requests.Push(awaited_);
  return ReplyOf(epoch_);
}

Reply TrainerAttachment::ReplyOf(uint64_t epoch) {
  return [this, epoch](v1::WorkerMessage message) {
    const Event event = message.has_opened() || message.has_resumed() ? Event::kHandover
                        : message.has_tracked()                       ? Event::kTracked
                                                                      : Event::kReply;
    const absl::MutexLock lock(&mutex_);
    if (epoch == epoch_ && Handle(event) == Action::kPass) reply_(std::move(message));
  };
}

void TrainerAttachment::Interrupt(const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  ++epoch_;
  scope_.reset();
  if (Handle(Event::kGenerationEnded) != Action::kSendInterrupted) return;
  v1::WorkerMessage message;
  message.mutable_interrupted()->set_cause(ToProto(cause).message());
  reply_(std::move(message));
}

void TrainerAttachment::Dismiss() {
  const absl::MutexLock lock(&mutex_);
  Handle(Event::kDismiss);
}

void TrainerAttachment::Deliver(v1::TrainerMessage request) {
  std::shared_ptr<GenerationScope> scope;
  const absl::MutexLock lock(&mutex_);
  if (request.has_resume()) awaited_ = request;
  if (Handle(request.has_resume() ? Event::kResume : Event::kRequest) != Action::kPass) return;
  if (!(scope = scope_.lock())) return;
  DataPlane* const live = request.has_fetch() || request.has_read() ? scope->data_plane() : nullptr;
  // A read that all members must confirm is no faster in a collective than from this host's GPUs.
  const v1::Fetch& fetch = request.fetch();
  if (live == nullptr ||
      (fetch.together() && live->gathers_together() && scope->requests.closed().ok() &&
       !(fetch.checked() && live->fetcher().reaches_all()))) {
    scope->requests.Push(std::move(request));
  } else {
    live->fetcher().Serve(std::move(request), ReplyOf(epoch_));
  }
}

void TrainerAttachment::Tell(v1::WorkerMessage message) {
  const absl::MutexLock lock(&mutex_);
  if (reply_) reply_(std::move(message));
}

}  // namespace shardkeep
