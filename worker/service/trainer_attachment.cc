#include "worker/service/trainer_attachment.h"

#include "common/sharding/wire.h"

namespace shardkeep {

void TrainerAttachment::Attach(Reply reply, bool inherits) {
  // The scope must be destroyed after the lock is released, since its last work takes the lock.
  std::shared_ptr<GenerationScope> scope;
  const absl::MutexLock lock(&mutex_);
  reply_ = std::move(reply);
  attached_ = true;
  connected_ = opened_ = !inherits;
  dismissed_ = false;
  if (!inherits) return;
  awaited_.emplace().mutable_open();
  if ((scope = scope_.lock())) scope->requests.Push(*awaited_);
}

bool TrainerAttachment::Detach() {
  const absl::MutexLock lock(&mutex_);
  reply_ = nullptr;
  attached_ = connected_ = false;
  awaited_.reset();
  return std::exchange(opened_, false);
}

Reply TrainerAttachment::Connect(const std::shared_ptr<GenerationScope>& scope) {
  const absl::MutexLock lock(&mutex_);
  scope_ = scope;
  if (awaited_) scope->requests.Push(*awaited_);
  return ReplyOf(epoch_);
}

Reply TrainerAttachment::ReplyOf(uint64_t epoch) {
  return [this, epoch](v1::WorkerMessage message) {
    const absl::MutexLock lock(&mutex_);
    if (epoch != epoch_ || !reply_) return;
    if (message.has_opened() || message.has_resumed()) {
      connected_ = opened_ = true;
      awaited_.reset();
    }
    if (connected_ || message.has_tracked()) reply_(std::move(message));
  };
}

void TrainerAttachment::Interrupt(const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  ++epoch_;
  scope_.reset();
  if (!std::exchange(connected_, false)) return;
  v1::WorkerMessage message;
  message.mutable_interrupted()->set_cause(ToProto(cause).message());
  reply_(std::move(message));
}

void TrainerAttachment::Dismiss() {
  const absl::MutexLock lock(&mutex_);
  dismissed_ = true;
  opened_ = false;
  AnswerIfDismissed();
}

void TrainerAttachment::AnswerIfDismissed() {
  if (!dismissed_ || !awaited_) return;
  v1::WorkerMessage message;
  if (awaited_->has_resume()) {
    message.mutable_resumed()->set_dismissed(true);
  } else {
    *message.mutable_failed() = ToProto(Aborted("this member has left the job."));
  }
  awaited_.reset();
  reply_(std::move(message));
}

void TrainerAttachment::Deliver(v1::TrainerMessage request) {
  std::shared_ptr<GenerationScope> scope;
  const absl::MutexLock lock(&mutex_);
  if (request.has_resume()) {
    connected_ = false;
    awaited_ = request;
    AnswerIfDismissed();
  } else if (!connected_) {
    return;
  }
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
