#pragma once

#include <optional>

#include "client/cli/launching.h"
#include "common/base/clock.h"

namespace shardkeep {

// Supervises the worker and the trainer of one member on this node. It reports each exit to the
// coordinator, which answers whether to restart the process or go on without it.
class LocalMember {
 public:
  enum class Phase {
    kWaiting,  // The job is not ready for its trainer yet.
    kRunning,
    kEnded,    // A process has exited, and is not restarted.
    kLeaving,  // The job goes on without it.
    kGone,
  };

  static constexpr absl::Duration kStopCallTimeout = absl::Seconds(3);

  LocalMember(const Launching& launching, int rank, int local, uint64_t restart_epoch)
      : launching_(launching), rank_(rank), local_(local), restart_epoch_(restart_epoch) {}

  absl::Status StartWorker();
  // Starts, kills or reports processes as `job` requires. `stale` says that the coordinator could
  // not be asked for it. Returns whether a report was made, which makes the job out of date.
  absl::StatusOr<bool> Reconcile(const v1::Job& job, bool stale);

  // Makes one call of Peer.Stop to this member's worker. Fails if none is running or it is silent.
  absl::StatusOr<v1::StopResponse> Stop(v1::StopRequest::Target target,
                                        const std::string& reason) const;

  int rank() const { return rank_; }
  Phase phase() const { return phase_; }
  // Whether a process has failed, and nothing has been done about that yet.
  bool crashed() const {
    const bool failed = trainer && !trainer->running() && trainer->exit_code() != 0;
    return phase_ == Phase::kRunning && (failed || WorkerHasEnded());
  }
  // Whether it has left in order, handing its state over, instead of being lost.
  bool drained() const { return drained_; }
  // The signal that was sent to its trainer to stop the job, or zero.
  int stop_signal() const { return stop_signal_; }

  std::optional<Child> worker;
  std::optional<Child> trainer;

 private:
  bool WorkerHasEnded() const { return worker && !worker->running(); }
  bool MayStartTrainer(const v1::Job& job) const;
  void KillLostOrFailed(const v1::Member& member);
  void KillHung(const v1::Member& member);
  // Acts on a trainer that a stop signal has ended. Returns whether the job must stop.
  bool StopsJob(const v1::Job& job);
  std::optional<v1::ReportExitRequest> NextReport(const v1::Job& job);
  absl::Status ApplyResponse(const v1::ReportExitResponse& response,
                             const v1::ReportExitRequest& report);
  void Leave(const v1::Member& member);

  const Launching& launching_;
  const int rank_;
  const int local_;
  uint64_t restart_epoch_;
  Phase phase_ = Phase::kWaiting;
  std::string peer_address_;  // Of its worker, as the coordinator last said.
  int stop_signal_ = 0;
  bool drained_ = false;
  bool killed_for_epoch_ = false;
  bool worker_reported_ = false;
  bool trainer_reported_ = false;
  std::optional<Deadline> exit_deadline_;  // When the trainer is killed, unless it has exited.
  std::optional<Deadline> dump_deadline_;  // When one that hangs has had time to write its stacks.
};

}  // namespace shardkeep
