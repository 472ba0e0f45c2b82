#pragma once

#include <vector>

#include "worker/checkpoint/loader.h"
#include "worker/gather_schedule.h"
#include "worker/plenary.h"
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
  absl::Status Fetch(const v1::TrainerMessage& request);
  absl::Status ShareBytes();
  absl::Status BeginRound(const v1::BeginRound& round);
  absl::Status Edit(const v1::Edit& edit);
  absl::Status Measure(const v1::Measure& measure);
  absl::Status Step(const v1::Step& step);
  // For a request that all members make together, and that is no step.
  absl::Status Convene();

  // Does nothing if the meeting has begun. The gathers that lead up to it are part of it.
  absl::Status BeginMeeting();
  // Joins the gathers that are due and that this trainer has not asked for.
  void JoinGathers(std::span<const int> buckets);
  // Sums `own` over all members, and runs the round that any of them has asked for.
  absl::StatusOr<Agenda> Meet(Agenda own);
  // Joins the rounds of other members until none has gradients left.
  absl::StatusOr<Agenda> MeetUntilQuiet(const Agenda& own);
  // The same, and then with the model's other parts. A member that is at the step, or is choosing
  // tensors for a joint norm, goes on meeting until all have caught up.
  absl::StatusOr<Agenda> MeetAll(Agenda own, std::span<const int> chosen = {});
  absl::Status AdoptBytes();
  absl::Status RunRound(Agenda& own, Agenda& totals);
  // Waits for the trainer's gradients for `bucket`. Returns where they are, unless it has none.
  absl::StatusOr<std::optional<int64_t>> AwaitBucket(int bucket);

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
  GatherSchedule gathers_;
  std::vector<int> order_;
  uint64_t version_;  // See ShardGate.
  bool meeting_ = false;
  int64_t rounds_ = 0;
  uint64_t buckets_received_ = 0;
  bool quiet_ = true;        // No round has run since all members last met without gradients.
  bool sum_in_use_ = false;  // The latest request measured, scaled or clamped the gradients.
  int64_t step_start_ns_ = NowNs();
};

}  // namespace shardkeep
