#pragma once

#include <memory>
#include <optional>

#include "worker/step/generation_scope.h"

namespace shardkeep {

// Connects a model's trainer, which may be replaced, to its term, which may be too. After a fault
// neither hears what belongs to the time before, until the trainer has resumed. Thread-safe.
class TrainerAttachment {
 public:
  // A trainer that `inherits` a running model waits for a term to answer its Open.
  void Attach(Reply reply, bool inherits);
  // Returns whether the trainer had been given the model.
  bool Detach();
  bool attached() const { return attached_; }

  // Returns what the term answers through.
  Reply Connect(const std::shared_ptr<GenerationScope>& scope);
  // The term has ended, and another will follow.
  void Interrupt(const absl::Status& cause);
  // None will, since the member has left the job.
  void Dismiss();

  void Deliver(v1::TrainerMessage request);
  // Past the term.
  void Tell(v1::WorkerMessage message);

 private:
  Reply ReplyOf(uint64_t epoch);
  void AnswerIfDismissed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  Reply reply_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> attached_ = false;
  std::weak_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;    // Rises when a term ends.
  bool in_step_ ABSL_GUARDED_BY(mutex_) = false;  // The trainer and the term know of each other.
  bool opened_ ABSL_GUARDED_BY(mutex_) = false;
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  // An Open or a Resume, which goes to each term until one answers it.
  std::optional<v1::TrainerMessage> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
