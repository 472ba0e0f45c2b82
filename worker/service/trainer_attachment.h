#pragma once

#include <memory>
#include <optional>

#include "worker/step/generation_scope.h"

namespace shardkeep {

// Connects a model's trainer to its present generation. Either may be replaced. After a fault,
// messages in both directions are dropped until the trainer has resumed. Thread-safe.
class TrainerAttachment {
 public:
  // A trainer that `inherits` a running model waits for a generation to answer its Open.
  void Attach(Reply reply, bool inherits);
  // Returns whether the trainer had been given the model.
  bool Detach();
  bool attached() const { return attached_; }

  // Routes requests to `scope`, and returns the function through which it answers.
  Reply Connect(const std::shared_ptr<GenerationScope>& scope);
  // Tells the trainer that the generation has ended, and that another will follow.
  void Interrupt(const absl::Status& cause);
  // Notes that no generation will follow, since this member has left the job.
  void Dismiss();

  void Deliver(v1::TrainerMessage request);
  // Sends a message to the trainer, whatever the state of the generation.
  void Tell(v1::WorkerMessage message);

 private:
  Reply ReplyOf(uint64_t epoch);
  void AnswerIfDismissed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  Reply reply_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> attached_ = false;
  std::weak_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;      // Rises when a generation ends.
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;  // Messages pass in both directions.
  bool opened_ ABSL_GUARDED_BY(mutex_) = false;
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  // An Open or a Resume, which goes to each generation until one answers it.
  std::optional<v1::TrainerMessage> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
