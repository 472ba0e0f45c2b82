#pragma once

#include <vector>

#include "common/mailbox.h"
#include "worker/attendance.h"
#include "worker/generation.h"

namespace shardkeep {

// Turns one trainer's requests into collectives that match those of its peers. It runs on one
// thread, the only one that issues any. docs/architecture.md describes the protocol.
class StepDriver {
 public:
  struct Wiring {
    const Surroundings& surroundings;
    ShardStore& store;
    Generation& generation;
    Attendance& attendance;
    Mailbox<v1::TrainerMessage>& requests;
    Reply reply;
    // Told, on another thread, of a collective that has failed in the background.
    std::function<void(const absl::Status&)> on_fault;
  };

  explicit StepDriver(Wiring wiring);

  // Serves requests until something fails or the mailbox is closed. Work may still be in flight.
  absl::Status Run();

 private:
  absl::Status Serve(const v1::TrainerMessage& request);
  absl::Status Start();
  absl::Status BeginRound(const v1::BeginRound& round);
  absl::Status Edit(const v1::Edit& edit);
  absl::Status Measure();
  absl::Status Step(const v1::Step& step);

  // Sums `own` over all members, and runs the round that any of them has asked for.
  absl::StatusOr<Agenda> Meet(Agenda own);
  // Joins the rounds of other members until none has gradients left, and until at least
  // `at_step` members have reached the step.
  absl::StatusOr<Agenda> MeetUntilQuiet(const Agenda& own, int at_step);
  absl::Status RunRound(Agenda& own, Agenda& totals);
  // Waits for the trainer's gradients for `bucket`. Returns where they are, unless it has none.
  absl::StatusOr<std::optional<int64_t>> AwaitBucket(int bucket);

  absl::StatusOr<v1::Decision> Vote(const v1::Step& step, const absl::Status& objection);
  void LearnOrder(Agenda& totals, v1::Stepped& stepped);
  absl::Status Commit(const Updater::Prepared& update);
  // Waits until the broadcasts have ended well on every member. NCCL can give one member garbage,
  // and no error, when another fails.
  absl::Status Confirm();
  // Waits until the GPU has done what the trainer gave it before the fence.
  absl::Status AwaitTrainer(int fence) const;
  bool on_gpu() const { return plan_.device() != DeviceKind::kCpu; }
  // Sends `message` if the collective has succeeded.
  Completion ReplyOnSuccess(std::optional<v1::WorkerMessage> message) const;

  const Wiring wiring_;
  const Plan& plan_;
  std::vector<int> order_;
  int64_t rounds_ = 0;
  uint64_t buckets_received_ = 0;
  bool quiet_ = true;        // No round has run since all members last met without gradients.
  bool sum_in_use_ = false;  // The latest request measured, scaled or clamped the gradients.
  int64_t step_start_ns_ = 0;
};

}  // namespace shardkeep
