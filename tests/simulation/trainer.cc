#include "tests/simulation/trainer.h"

namespace shardkeep::simulation {

Trainer::Trainer(bool inherits) {
  if (inherits) return;
  machine_.Handle(TrainerMachine::Keep{});
  machine_.Handle(TrainerMachine::Kept{});
}

bool Trainer::has_ended() const {
  return machine_.state() == TrainerState::kRemoved || machine_.state() == TrainerState::kFailed;
}

void Trainer::Act(bool wants_steps, bool reads_early) {
  using Machine = TrainerMachine;
  const TrainerState state = machine_.state();
  if (!replies.empty()) {
    has_resumed_ = has_resumed_ || std::holds_alternative<Machine::Resumed>(replies.front());
    Handle(replies.front());
    replies.pop_front();
  } else if (!machine_.kept()) {
    return;  // Its Open has not been answered.
  } else if (machine_.interrupted() || !has_resumed_) {
    Handle(Machine::Resume{});
  } else if (state == TrainerState::kDiscarding || state == TrainerState::kCatchingUp) {
    Handle(Machine::Restore{});
  } else if (machine_.deferred()) {
    Handle(Machine::Conclude{reads_early});
  } else if (machine_.owes_flush()) {
    Handle(Machine::Step{Machine::Commit::kFlush, Machine::Timing::kFinal});
  } else if (wants_steps) {
    Handle(Machine::Step{Machine::Commit::kUpdate, Machine::Timing::kDeferred});
  }
}

void Trainer::Handle(const TrainerMachine::Event& event) {
  for (const TrainerMachine::Action& action : machine_.Handle(event)) {
    if (const auto* step = std::get_if<TrainerMachine::SendStep>(&action)) {
      requests.emplace_back(Step{step->commit == TrainerMachine::Commit::kFlush, machine_.steps()});
    } else if (std::holds_alternative<TrainerMachine::SendConclude>(action)) {
      requests.emplace_back(Conclude{});
    } else if (std::holds_alternative<TrainerMachine::SendResume>(action)) {
      requests.emplace_back(Resume{});
    }
  }
}

}  // namespace shardkeep::simulation
