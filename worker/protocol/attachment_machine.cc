#include "worker/protocol/attachment_machine.h"

namespace shardkeep {

AttachmentMachine::Action AttachmentMachine::Handle(Event event) {
  const State from = state_;
  const bool waits = from == State::kOpening || from == State::kResuming;
  switch (event) {
    case Event::kOpenNew:
      return Enter(State::kAttached);
    case Event::kOpenRunning:
      return Enter(State::kOpening, Action::kRepeatRequest);
    case Event::kResume:
      if (from == State::kDismissed) return Action::kSendDismissed;
      return from == State::kDetached ? Action::kNone : Enter(State::kResuming, Action::kPass);
    case Event::kRequest:
    case Event::kReply:
      return from == State::kAttached ? Action::kPass : Action::kNone;
    case Event::kDetach:
      return Enter(State::kDetached, has_model() ? Action::kHalt : Action::kNone);
    case Event::kGenerationBegan:
      return waits ? Action::kRepeatRequest : Action::kNone;
    case Event::kHandover:
      return waits || from == State::kAttached ? Enter(State::kAttached, Action::kPass)
                                               : Action::kNone;
    case Event::kTracked:
      return from == State::kDetached ? Action::kNone : Action::kPass;
    case Event::kGenerationEnded:
      return from == State::kAttached ? Enter(State::kInterrupted, Action::kSendInterrupted)
                                      : Action::kNone;
    case Event::kDismiss:
      if (from == State::kDetached) return Action::kNone;
      return Enter(State::kDismissed, from == State::kResuming  ? Action::kSendDismissed
                                      : from == State::kOpening ? Action::kRefuseOpen
                                                                : Action::kNone);
  }
  return Action::kNone;
}

}  // namespace shardkeep
