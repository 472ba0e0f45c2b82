#pragma once

#include <deque>
#include <variant>

#include "client/internal/trainer_machine.h"

namespace shardkeep::simulation {

// A script that loops over steps(), on the real TrainerMachine.
class Trainer {
 public:
  struct Open {};
  // It names the steps that the trainer believes to be committed.
  struct Step {
    bool flush;
    int64_t steps;
  };
  struct Conclude {};
  struct Resume {};
  using Request = std::variant<Open, Step, Conclude, Resume>;

  // A trainer that `inherits` is new to a running model. Any other has just had its own kept.
  explicit Trainer(bool inherits);

  // Reads one message, or else does the next thing in its script.
  void Act(bool wants_steps, bool reads_early);
  bool has_ended() const;
  bool has_resumed() const { return has_resumed_; }

  // Both directions keep their order, as a stream does.
  std::deque<Request> requests;
  std::deque<TrainerMachine::Event> replies;

 private:
  void Handle(const TrainerMachine::Event& event);

  TrainerMachine machine_;
  bool has_resumed_ = false;
};

}  // namespace shardkeep::simulation
