// Drives the trainer's machine against a model of its worker, through seeded schedules of faults.
#include "client/internal/trainer_machine.h"

#include <gtest/gtest.h>

#include <deque>
#include <set>

#include "tests/support/draw.h"

namespace shardkeep {
namespace {

using Machine = TrainerMachine;

// A program with its worker. The worker's messages wait in a queue, as they do on the stream.
class TrainerSchedule {
 public:
  explicit TrainerSchedule(int seed) : draw_(seed) {
    if (!draw_.OneIn(3)) return;
    kept_ = true;
    committed_ = arena_ = 5;
    Deliver(Machine::Inherited{committed_});
  }

  const Machine& machine() const { return machine_; }
  int64_t committed() const { return committed_; }

  void Advance() {
    const int choice = draw_.Between(0, 19);
    if (choice < 8) Deliver(ProgramEvent());
    if (choice >= 8 && choice < 15 && !inbox_.empty()) Receive();
    if (choice >= 15 && choice < 19) Work();
    if (choice == 19 && draw_.OneIn(2)) Fault();
  }

  // Without further faults, the program and the worker come to rest.
  void Settle() {
    for (int round = 0; round < 4; ++round) {
      Deliver(Machine::Conclude{});
      if (machine_.interrupted() || machine_.state() == TrainerState::kCatchingUp) {
        Deliver(Machine::Resume{});
      }
      Work();
      while (!inbox_.empty()) Receive();
      Deliver(Machine::Restore{});
    }
  }

 private:
  // Any event may come in any state, since the machine must turn down those that do not fit.
  Machine::Event ProgramEvent() {
    switch (draw_.Between(0, 6)) {
      case 0:
        return Machine::Step{Machine::Commit::kUpdate,
                             static_cast<Machine::Timing>(draw_.Between(0, 2))};
      case 1:
        return Machine::Step{Machine::Commit::kFlush, Machine::Timing::kFinal};
      case 2:
      case 3:
        return Machine::Conclude{.early = draw_.OneIn(2)};
      case 4:
        return draw_.OneIn(4) ? Machine::Event(Machine::Keep{}) : Machine::Restore{};
      case 5:
        return Machine::Resume{.keep_edits = draw_.OneIn(2)};
      default:
        return Machine::Restore{};
    }
  }

  void Receive() {
    const Machine::Event event = inbox_.front();
    inbox_.pop_front();
    const bool listens = machine_.link() == Machine::Link::kAttached;
    if (const auto* stepped = std::get_if<Machine::Stepped>(&event); stepped && listens) {
      arena_ = stepped->steps;
    }
    if (const auto* resumed = std::get_if<Machine::Resumed>(&event)) {
      arena_ = resumed->steps;
    }
    Deliver(event);
    undone_ = undone_ && machine_.link() != Machine::Link::kAttached;
  }

  void Deliver(const Machine::Event& event) {
    const TrainerState before = machine_.state();
    const bool ignored = machine_.Admit(Access::kChange) == Admission::kIgnore;
    for (const Machine::Action& action : machine_.Handle(event)) {
      EXPECT_TRUE(before != TrainerState::kRemoved && before != TrainerState::kFailed);
      EXPECT_FALSE(ignored && std::holds_alternative<Machine::SendStep>(action));
      std::visit([&](const auto& which) { Perform(which); }, action);
    }
    const TrainerState after = machine_.state();
    // Only the program itself says that it has gone back to the last commit.
    if (ignored && !std::holds_alternative<Machine::Restore>(event)) {
      EXPECT_TRUE(after == before || after == TrainerState::kRemoved ||
                  after == TrainerState::kFailed);
    }
    EXPECT_TRUE(machine_.steps() <= committed_ || undone_);
    if (machine_.interrupted() || machine_.deferred()) {
      EXPECT_NE(machine_.Admit(Access::kRead), Admission::kProceed);
      EXPECT_NE(machine_.Admit(Access::kChange), Admission::kProceed);
    }
  }

  void Perform(Machine::SendStep step) {
    if (!attached_) return;
    EXPECT_FALSE(step_) << "a commit was sent while another was unanswered";
    step_ = step;
  }
  void Perform(Machine::SendConclude conclude) {
    if (step_) step_->timing = conclude.early ? Machine::Timing::kEarly : Machine::Timing::kFinal;
  }
  void Perform(Machine::SendKeep) {
    if (!attached_) return;
    const bool refused = draw_.OneIn(4);
    if (refused || draw_.OneIn(2)) inbox_.emplace_back(Machine::Kept{refused});
    kept_ = kept_ || !refused;
    if (!refused) Interrupt();
  }
  void Perform(Machine::SendResume resume) {
    EXPECT_TRUE(kept_);
    if (early_) RollBack();
    EXPECT_TRUE(!resume.has_weights || arena_ == committed_) << "it would train on old weights";
    attached_ = false;
    resuming_ = true;
  }
  void Perform(Machine::AbandonSaves) {}

  void Work() {
    if (std::exchange(resuming_, false)) {
      attached_ = !draw_.OneIn(40);
      inbox_.push_back(attached_ ? Machine::Event(Machine::Resumed{committed_})
                                 : Machine::Dismissed{});
    }
    // Another trainer may have a deferred step commit early.
    if (!step_ || (step_->timing == Machine::Timing::kDeferred && !draw_.OneIn(4))) return;
    const bool refused = draw_.OneIn(10);
    if (!refused) Commit();
    const bool pause = kept_ && !refused && !early_ && draw_.OneIn(10);
    step_.reset();
    inbox_.emplace_back(Machine::Stepped{committed_, refused, early_, pause});
    if (pause) Interrupt();
  }

  void Commit() {
    committed_ += step_->commit == Machine::Commit::kUpdate ? 1 : 0;
    early_ = step_->timing != Machine::Timing::kFinal;
    if (!early_) final_ = committed_;
  }

  void RollBack() {
    committed_ = final_;
    early_ = false;
    undone_ = true;
  }

  void Fault() {
    if (!kept_ || draw_.OneIn(40)) {
      inbox_.emplace_back(Machine::Failed{});
      attached_ = resuming_ = false;
    } else if (attached_) {
      if (step_ && draw_.OneIn(2)) Commit();  // A survivor had seen the decision.
      Interrupt();
    }
    step_.reset();
  }

  void Interrupt() {
    attached_ = false;
    inbox_.emplace_back(Machine::Interrupted{});
  }

  Draw draw_;
  Machine machine_;
  int64_t arena_ = 0;  // The commit whose weights the trainer has.
  std::deque<Machine::Event> inbox_;
  // The rest is the worker's.
  int64_t committed_ = 0;
  int64_t final_ = 0;    // The steps of the last commit that was not early.
  bool undone_ = false;  // The trainer has yet to hear that an early commit is undone.
  bool early_ = false;
  bool kept_ = false;
  bool attached_ = true;
  bool resuming_ = false;
  std::optional<Machine::SendStep> step_;
};

TEST(TrainerMachineTest, AgreesWithItsWorkerAfterAnySchedule) {
  std::set<TrainerState> seen;
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    TrainerSchedule schedule(seed);
    for (int turn = 0; turn < 200; ++turn) {
      schedule.Advance();
      seen.insert(schedule.machine().state());
    }
    schedule.Settle();
    const Machine& machine = schedule.machine();
    if (machine.state() == TrainerState::kRemoved || machine.state() == TrainerState::kFailed) {
      continue;
    }
    EXPECT_EQ(machine.state(),
              machine.owes_flush() ? TrainerState::kCommittedEarly : TrainerState::kRunning);
    EXPECT_EQ(machine.steps(), schedule.committed());
  }
  EXPECT_EQ(seen.size(), static_cast<size_t>(TrainerState::kFailed) + 1);
}

TEST(TrainerMachineTest, KeepLosesNothingEvenIfItsAnswerIsOvertaken) {
  Machine machine;
  machine.Handle(Machine::Keep{});
  machine.Handle(Machine::Interrupted{});
  const auto resume = std::get<Machine::SendResume>(machine.Handle(Machine::Resume{}).front());
  EXPECT_TRUE(resume.has_weights && resume.has_gradients);
  machine.Handle(Machine::Resumed{});
  EXPECT_EQ(machine.state(), TrainerState::kRunning);
}

}  // namespace
}  // namespace shardkeep
