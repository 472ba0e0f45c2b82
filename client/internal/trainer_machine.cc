#include "client/internal/trainer_machine.h"

namespace shardkeep {

TrainerMachine::Actions TrainerMachine::Handle(const Event& event) {
  if (state_ == TrainerState::kRemoved || state_ == TrainerState::kFailed) return {};
  return std::visit([this](const auto& which) { return On(which); }, event);
}

Admission TrainerMachine::Admit(Access access) const {
  if (access == Access::kControl) return Admission::kProceed;
  if (deferred()) return access == Access::kClear ? Admission::kProceed : Admission::kCommitFirst;
  const bool discards = state_ == TrainerState::kDiscarding || state_ == TrainerState::kCatchingUp;
  if (discards && access != Access::kRead) return Admission::kIgnore;
  return interrupted() ? Admission::kRecoverFirst : Admission::kProceed;
}

bool TrainerMachine::deferred() const {
  return state_ == TrainerState::kDeferred || state_ == TrainerState::kOvertaken;
}

bool TrainerMachine::interrupted() const {
  return link_ == Link::kPausing || link_ == Link::kInterrupted || link_ == Link::kResuming;
}

bool TrainerMachine::may_resume() const {
  return kept() &&
         (interrupted() || (link_ == Link::kAttached && !in_doubt_ && resumed_at_ == steps_));
}

bool TrainerMachine::idle() const {
  return state_ == TrainerState::kRunning || state_ == TrainerState::kCommittedEarly;
}

void TrainerMachine::BecomeIdle() {
  state_ = owes_flush() ? TrainerState::kCommittedEarly : TrainerState::kRunning;
}

// A trainer that catches up discards already, and one that is being kept has nothing to discard.
void TrainerMachine::Discard() {
  if (state_ == TrainerState::kCatchingUp || state_ == TrainerState::kKeeping) return;
  state_ = TrainerState::kDiscarding;
}

TrainerMachine::Actions TrainerMachine::End(TrainerState state) {
  link_ = interrupted() ? Link::kCutOff : Link::kFailed;
  state_ = state;
  return {AbandonSaves{}};
}

// ---- Events from the trainer's program

TrainerMachine::Actions TrainerMachine::On(const Step& step) {
  if (!idle()) return {};
  in_doubt_ = step.commit;
  state_ = step.timing == Timing::kDeferred ? TrainerState::kDeferred : TrainerState::kVoting;
  return {SendStep{step.commit, step.timing}};
}

TrainerMachine::Actions TrainerMachine::On(Conclude conclude) {
  if (state_ == TrainerState::kOvertaken) BecomeIdle();
  if (!deferred()) return {};
  state_ = TrainerState::kVoting;
  return {SendConclude{conclude.early}};
}

TrainerMachine::Actions TrainerMachine::On(Keep) {
  if (!idle()) return {};
  state_ = TrainerState::kKeeping;
  return {SendKeep{}};
}

TrainerMachine::Actions TrainerMachine::On(Resume resume) {
  if (!may_resume() || link_ == Link::kPausing || link_ == Link::kResuming) return {};
  const bool keeping = state_ == TrainerState::kKeeping;
  // The workers may have applied a commit in doubt, or undone an early one.
  const bool current =
      resume.weights_whole && !owes_flush() && in_doubt_.value_or(Commit::kFlush) == Commit::kFlush;
  link_ = Link::kResuming;
  Discard();
  return {SendResume{.has_weights = current && (resume.keep_edits || keeping),
                     .has_gradients = keeping},
          AbandonSaves{}};
}

TrainerMachine::Actions TrainerMachine::On(Restore) {
  const bool behind = state_ == TrainerState::kDiscarding || state_ == TrainerState::kCatchingUp;
  if (!behind) return {};
  // Another fault may have come since Resumed, and then the trainer must go back once more.
  state_ = TrainerState::kDiscarding;
  if (link_ == Link::kAttached) BecomeIdle();
  return {};
}

// ---- Events from the worker

TrainerMachine::Actions TrainerMachine::On(Inherited inherited) {
  if (state_ != TrainerState::kRunning || kept()) return {};
  state_ = TrainerState::kCatchingUp;
  resumed_at_ = steps_ = inherited.steps;
  return {};
}

TrainerMachine::Actions TrainerMachine::On(const Stepped& stepped) {
  if (!stepping()) return {};
  in_doubt_.reset();
  if (!stepped.refused) {
    steps_ = stepped.steps;
    last_timing_ = stepped.early ? Timing::kEarly : Timing::kFinal;
  }
  if (stepped.pause) {
    link_ = Link::kPausing;
    Discard();
  } else if (deferred()) {
    state_ = TrainerState::kOvertaken;
  } else {
    BecomeIdle();
  }
  return {};
}

TrainerMachine::Actions TrainerMachine::On(Kept kept) {
  if (state_ != TrainerState::kKeeping || link_ != Link::kAttached) return {};
  if (kept.refused) {
    BecomeIdle();
  } else {
    link_ = Link::kPausing;
    resumed_at_ = steps_;
  }
  return {};
}

TrainerMachine::Actions TrainerMachine::On(Interrupted) {
  if (link_ != Link::kResuming) link_ = Link::kInterrupted;
  // Only a kept model is interrupted, and this message may overtake Kept.
  if (!kept()) resumed_at_ = steps_;
  Discard();
  return {AbandonSaves{}};
}

TrainerMachine::Actions TrainerMachine::On(const Resumed& resumed) {
  if (link_ != Link::kResuming) return {};
  link_ = Link::kAttached;
  in_doubt_.reset();
  resumed_at_ = steps_ = resumed.steps;
  last_timing_ = Timing::kFinal;
  if (state_ == TrainerState::kKeeping) BecomeIdle();
  return {};
}

TrainerMachine::Actions TrainerMachine::On(Dismissed) {
  return link_ == Link::kResuming ? End(TrainerState::kRemoved) : Actions();
}

TrainerMachine::Actions TrainerMachine::On(Failed) { return End(TrainerState::kFailed); }

}  // namespace shardkeep
