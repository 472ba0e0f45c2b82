#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "client/types.h"

namespace shardkeep {

// Decides how a trainer commits its steps and recovers from faults. It has no thread, clock or I/O:
// its driver reports events, and carries out the actions that it gets back, in order. An event that
// means nothing in the current state changes nothing, and has no actions.
//
// The machine has two parts. TrainerState says where the trainer's program is, and Link says what
// the worker currently answers.
//
//   kRunning         Step (deferred)       kDeferred
//   kRunning         Step (otherwise)      kVoting
//   kDeferred        Conclude              kVoting
//   kDeferred        Stepped               kOvertaken, which Conclude leaves as if it had voted
//   kVoting          Stepped               kRunning, or kCommittedEarly if any member was early
//   kCommittedEarly  Step (a flush)        kVoting
//   kRunning         Keep                  kKeeping, which Resumed or a refusal leaves
//   kRunning         Inherited             kCatchingUp
//   the others       Interrupted, a pause  kDiscarding
//   kDiscarding      Resumed, Restore      kRunning; kCatchingUp does the same
//   any              Dismissed, Failed     kRemoved, kFailed
class TrainerMachine {
 public:
  enum class Link {
    kAttached,
    kPausing,      // An interruption is announced, but a save in progress is still answered.
    kInterrupted,  // The worker answers nothing until Resume.
    kResuming,
    kFailed,  // The worker answers only reads.
    kCutOff,  // The model has failed while it was interrupted, so the worker answers nothing.
  };
  enum class Commit { kUpdate, kFlush, kLoad };
  // When a commit is voted on: at the end of an iteration, before that, or once it is concluded.
  enum class Timing { kFinal, kEarly, kDeferred };

  // ---- Events from the trainer's program

  struct Step {
    Commit commit = Commit::kUpdate;
    Timing timing = Timing::kFinal;
  };
  // The iteration has ended or, if `early`, reads a weight.
  struct Conclude {
    bool early = false;
  };
  struct Keep {};
  // Asks for the last commit. While the link is kPausing, wait for Interrupted first.
  struct Resume {
    bool keep_edits = false;    // The program's writes to the arena should stay if they can.
    bool weights_whole = true;  // Every bucket of the last broadcast has arrived.
  };
  // The program is at a loop boundary, and has gone back to the commit that Resumed named.
  struct Restore {};

  // ---- Events from the worker

  // Open has found the model running.
  struct Inherited {
    int64_t steps = 0;
  };
  struct Stepped {
    int64_t steps = 0;
    bool refused = false;
    bool early = false;
    bool pause = false;  // The members change, and Interrupted follows.
  };
  struct Kept {
    bool refused = false;
  };
  struct Interrupted {};
  // The workers have undone any early commits.
  struct Resumed {
    int64_t steps = 0;
  };
  struct Dismissed {};
  struct Failed {};

  using Event = std::variant<Step, Conclude, Keep, Resume, Restore, Inherited, Stepped, Kept,
                             Interrupted, Resumed, Dismissed, Failed>;

  // ---- Actions

  struct SendStep {
    Commit commit;
    Timing timing;
  };
  struct SendConclude {
    bool early;
  };
  struct SendKeep {};
  // The flags say what the worker may leave as it is.
  struct SendResume {
    bool has_weights;
    bool has_gradients;
  };
  // No save in progress will be answered.
  struct AbandonSaves {};

  using Action = std::variant<SendStep, SendConclude, SendKeep, SendResume, AbandonSaves>;
  using Actions = std::vector<Action>;

  Actions Handle(const Event& event);
  Admission Admit(Access access) const;

  TrainerState state() const { return state_; }
  Link link() const { return link_; }
  // The steps of the last commit that this trainer has heard of, and whether that came early.
  int64_t steps() const { return steps_; }
  bool owes_flush() const { return last_timing_ == Timing::kEarly; }
  // Whether the model survives faults.
  bool kept() const { return resumed_at_.has_value(); }
  // Whether a step has begun, and has not been concluded.
  bool deferred() const;
  // Whether the worker may begin an update at any moment.
  bool stepping() const { return in_doubt_ && link_ == Link::kAttached; }
  // Whether the link is down in a way that Resume repairs.
  bool interrupted() const;
  // Whether Resume is allowed. Without an interruption it is, until the next step.
  bool may_resume() const;

 private:
  Actions On(const Step& step);
  Actions On(Conclude conclude);
  Actions On(Keep);
  Actions On(Resume resume);
  Actions On(Restore);
  Actions On(Inherited inherited);
  Actions On(const Stepped& stepped);
  Actions On(Kept kept);
  Actions On(Interrupted);
  Actions On(const Resumed& resumed);
  Actions On(Dismissed);
  Actions On(Failed);

  // Whether the program may begin a commit.
  bool idle() const;
  void BecomeIdle();
  void Discard();
  Actions End(TrainerState state);

  TrainerState state_ = TrainerState::kRunning;
  Link link_ = Link::kAttached;
  int64_t steps_ = 0;
  Timing last_timing_ = Timing::kFinal;
  // The commit that was sent and not answered. After an interruption only Resumed settles it.
  std::optional<Commit> in_doubt_;
  // For a kept model, the steps at which it was last kept, inherited or resumed.
  std::optional<int64_t> resumed_at_;
};

}  // namespace shardkeep
