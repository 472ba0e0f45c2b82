#pragma once

namespace shardkeep {

// Decides which messages pass between a model's trainer and its present generation. Either may be
// replaced. After a fault, messages in both directions are dropped until the trainer has resumed.
// It has no thread, clock or I/O.
class AttachmentMachine {
 public:
  enum class State {
    kDetached,
    kOpening,  // A new trainer of a running model waits for a generation to answer its Open.
    kAttached,
    kInterrupted,
    kResuming,
    kDismissed,  // This member has left the job, and its trainer may not know that yet.
  };
  enum class Event {
    // From the trainer.
    kOpenNew,
    kOpenRunning,
    kResume,
    kRequest,  // Any other.
    kDetach,
    // From the worker.
    kGenerationBegan,
    kHandover,  // The answer to Open or Resume.
    kTracked,   // It precedes the answer to Resume.
    kReply,     // Any other.
    kGenerationEnded,
    kDismiss,
  };
  enum class Action {
    kNone,
    kPass,             // Pass the message on.
    kRepeatRequest,    // Give the unanswered Open or Resume to the generation.
    kSendInterrupted,  // Tell the trainer that its generation has ended.
    kSendDismissed,    // Answer its Resume by saying that this member has left.
    kRefuseOpen,       // Answer its Open in the same way.
    kHalt,             // End the generation, in which the trainer may have left work half done.
  };

  Action Handle(Event event);
  State state() const { return state_; }

 private:
  bool has_model() const {
    return state_ == State::kAttached || state_ == State::kInterrupted ||
           state_ == State::kResuming;
  }
  Action Enter(State state, Action action = Action::kNone) {
    state_ = state;
    return action;
  }

  State state_ = State::kDetached;
};

}  // namespace shardkeep
