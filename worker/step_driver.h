#pragma once

#include <vector>

#include "worker/checkpoint/loader.h"
#include "worker/plenary.h"
#include "worker/sequencer.h"
#include "worker/step_context.h"

namespace shardkeep {

// Turns one trainer's requests into collectives that match those of its peers. It runs on one
// thread, the only one that issues any. docs/architecture.md describes the protocol.
class StepDriver {
 public:
  // `version` is the one that the gate is open at.
  StepDriver(const StepContext& context, uint64_t version);

  // Serves requests until something fails or the mailbox is closed. Work may still be in flight.
  absl::Status Run();

 private:
  // Serves those that may come at any time, and returns the first other.
  absl::StatusOr<v1::TrainerMessage> NextRequest(
      absl::Duration patience = absl::InfiniteDuration());
  absl::Status Serve(const v1::TrainerMessage& request);
  absl::StatusOr<v1::TrainerMessage> AwaitRequest(absl::Duration patience);
  absl::Status Resume(const v1::Resume& resume);
  absl::Status ShareBytes();
  absl::Status BeginRound(const v1::BeginRound& round);
  absl::Status Edit(const v1::Edit& edit);
  absl::Status Measure(const v1::Measure& measure);
  absl::Status Step(const v1::Step& step);
  // For a request that all members make together, and that is no step.
  absl::Status Convene();

  // Sums `own` over all members, and runs the round that any of them has asked for. A member that
  // is not `patient` may get nothing.
  absl::StatusOr<std::optional<Agenda>> Meet(Agenda own, bool patient = true);
  void AnswerRound(bool postponed) const;
  // Joins the rounds of other members until none has gradients left.
  absl::StatusOr<Agenda> MeetUntilQuiet(const Agenda& own);
  // The same, and then with the model's other parts. A member that is at the step, or is choosing
  // tensors for a joint norm, goes on meeting until all have caught up.
  absl::StatusOr<Agenda> MeetAll(Agenda own, std::span<const int> chosen = {});
  absl::Status AdoptBytes();
  absl::Status RunRound(Agenda& own, Agenda& totals);
  // Waits for the trainer's gradients for `bucket`, and returns where they are.
  absl::StatusOr<Reducer::Source> AwaitBucket(int bucket);

  // Meets until all members are at the step, and their trainers let it go ahead.
  absl::StatusOr<Agenda> MeetForStep(const v1::Step& step);
  absl::Status AwaitConclusion(Agenda& own, absl::Duration patience);
  absl::StatusOr<ShardStore::Progress> ProgressAfter(const v1::Step& step, Agenda& totals);
  void LearnOrder(Agenda& totals, v1::Stepped& stepped);

  const StepContext& context_;
  const Plan& plan_;
  const int everyone_;  // How many members the model has.
  const bool has_parts_;
  Plenary plenary_{context_};
  Plenary::Findings findings_;  // Of its last meeting.
  // The trainer's tracked state: as its chunks arrive, and as it was when last complete.
  TrackedState arriving_;
  TrackedState tracked_;
  std::optional<StagedLoad> load_;
  const std::unique_ptr<Sequencer> sequencer_ = Sequencer::For(context_);
  std::vector<int> order_;
  uint64_t version_;  // See ShardGate.
  // Why the trainer may be away for long, while other members need this one.
  enum class Absence { kNone, kUntilResume, kRoundPostponed } absence_;
  int64_t rounds_ = 0;
  // The last round of a step is expected to be as in the step before.
  int64_t rounds_before_step_ = 0;
  int64_t expected_last_round_ = 0;
  bool clamped_ = false;  // Since the last update.
  uint64_t buckets_received_ = 0;
  bool quiet_ = true;        // No round has run since all members last met without gradients.
  bool sum_in_use_ = false;  // The latest request measured, scaled or clamped the gradients.
  int64_t step_start_ns_ = NowNs();
};

}  // namespace shardkeep
