#pragma once

#include <vector>

#include "worker/gather_schedule.h"
#include "worker/shard_edits.h"
#include "worker/step_context.h"

namespace shardkeep {

// Turns one trainer's requests into collectives that match those of its peers. It runs on one
// thread, the only one that issues any. docs/architecture.md describes the protocol.
class StepDriver {
 public:
  explicit StepDriver(const StepContext& context);

  // Serves requests until something fails or the mailbox is closed. Work may still be in flight.
  absl::Status Run();

 private:
  // Serves those that may come at any time, and returns the first other.
  absl::StatusOr<v1::TrainerMessage> NextRequest();
  absl::Status Serve(const v1::TrainerMessage& request);
  absl::Status Fetch(const v1::TrainerMessage& request);
  absl::Status ShareBytes();
  absl::Status BeginRound(const v1::BeginRound& round);
  absl::Status Edit(const v1::Edit& edit);
  absl::Status Measure();
  absl::Status Step(const v1::Step& step);

  // Does nothing if the meeting has begun. The gathers that lead up to it are part of it.
  absl::Status BeginMeeting();
  // Joins the gathers that are due and that this trainer has not asked for.
  void JoinGathers(std::span<const int> buckets);
  // Sums `own` over all members, and runs the round that any of them has asked for.
  absl::StatusOr<Agenda> Meet(Agenda own);
  // Joins the rounds of other members until none has gradients left, and until at least
  // `at_step` members have reached the step.
  absl::StatusOr<Agenda> MeetUntilQuiet(const Agenda& own, int at_step);
  absl::Status AdoptBytes();
  absl::Status RunRound(Agenda& own, Agenda& totals);
  // Waits for the trainer's gradients for `bucket`. Returns where they are, unless it has none.
  absl::StatusOr<std::optional<int64_t>> AwaitBucket(int bucket);

  absl::StatusOr<v1::Decision> Vote(const v1::Step& step, const absl::Status& objection);
  void LearnOrder(Agenda& totals, v1::Stepped& stepped);
  absl::Status Commit(const Updater::Prepared& update);

  const StepContext& context_;
  const Plan& plan_;
  ShardEdits edits_;
  GatherSchedule gathers_;
  std::vector<int> order_;
  uint64_t version_ = 0;  // See ShardGate.
  bool meeting_ = false;
  int64_t rounds_ = 0;
  uint64_t buckets_received_ = 0;
  bool quiet_ = true;        // No round has run since all members last met without gradients.
  bool sum_in_use_ = false;  // The latest request measured, scaled or clamped the gradients.
  int64_t step_start_ns_ = NowNs();
};

}  // namespace shardkeep
