#pragma once

#include <optional>

#include "client/cli/launching.h"
#include "common/base/clock.h"

namespace shardkeep {

// One member's two processes, as their launcher sees to them. It tells the coordinator of each
// exit, and does as that says.
class LocalMember {
 public:
  enum class Phase {
    kWaiting,  // For the job to be ready for its trainer.
    kRunning,
    kEnded,    // An exit stands.
    kLeaving,  // The job goes on without it.
    kGone,
  };

  LocalMember(const Launching& launching, int rank, int local, uint64_t restart_epoch)
      : launching_(launching), rank_(rank), local_(local), restart_epoch_(restart_epoch) {}

  absl::Status StartWorker();
  // Does what `job`, which may be `stale`, and its processes call for. Returns whether it has
  // changed the job, which should be fetched again.
  absl::StatusOr<bool> Attend(const v1::Job& job, bool stale);

  int rank() const { return rank_; }
  Phase phase() const { return phase_; }
  // Whether it has handed its state over, and was not lost.
  bool drained() const { return drained_; }

  std::optional<Child> worker;
  std::optional<Child> trainer;

 private:
  bool WorkerHasEnded() const { return worker && !worker->running(); }
  bool MayStartTrainer(const v1::Job& job) const;
  void KillWhatIsGivenUp(const v1::Member& member);
  std::optional<v1::ReportExitRequest> NextReport(const v1::Job& job);
  absl::Status Obey(const v1::ReportExitResponse& response, const v1::ReportExitRequest& report);
  void Leave(const v1::Member& member);

  const Launching& launching_;
  const int rank_;
  const int local_;
  uint64_t restart_epoch_;
  Phase phase_ = Phase::kWaiting;
  bool drained_ = false;
  bool killed_for_epoch_ = false;
  bool told_of_worker_ = false;
  bool told_of_trainer_ = false;
  std::optional<Deadline> patience_;  // For its trainer to end by itself.
};

}  // namespace shardkeep
