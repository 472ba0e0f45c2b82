#pragma once

#include <memory>

#include "worker/protocol/attachment_machine.h"
#include "worker/step/generation_scope.h"

namespace shardkeep {

// Carries messages between a model's trainer and its present generation, as an AttachmentMachine
// decides. Thread-safe.
class TrainerAttachment {
 public:
  // A trainer that `inherits` a running model waits for a generation to answer its Open.
  void Attach(Reply reply, bool inherits);
  // Returns whether the trainer had been given the model.
  bool Detach();
  bool attached() const { return state_ != AttachmentMachine::State::kDetached; }

  // Routes requests to `scope`, and returns the function through which it answers.
  Reply Connect(const std::shared_ptr<GenerationScope>& scope);
  // Tells the trainer that the generation has ended.
  void Interrupt(const absl::Status& cause);
  // Notes that no generation will follow, since this member has left the job.
  void Dismiss();

  void Deliver(v1::TrainerMessage request);
  // Sends a message to the trainer, whatever the state of the generation.
  void Tell(v1::WorkerMessage message);

 private:
  using Event = AttachmentMachine::Event;
  using Action = AttachmentMachine::Action;

  // Feeds the machine, and carries out the actions that need nothing from the caller.
  Action Handle(Event event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Reply ReplyOf(uint64_t epoch);

  mutable absl::Mutex mutex_;
  AttachmentMachine machine_ ABSL_GUARDED_BY(mutex_);
  std::atomic<AttachmentMachine::State> state_{};  // The machine's, for those without the lock.
  Reply reply_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;          // Rises when a generation ends.
  v1::TrainerMessage awaited_ ABSL_GUARDED_BY(mutex_);  // The last Open or Resume.
};

}  // namespace shardkeep
