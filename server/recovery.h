#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/sharding/division.h"
#include "server/negotiations.h"
#include "server/roster.h"

namespace shardkeep {

// The coordinator's state machine for a job's kept model. Its state is Keeping.phase:
//
//   Running, Moving  a fault or a resize      Settling
//   Settling         all holders have reported  Moving, with the highest commit and a new layout
//   Moving           all members are ready    Running, once the layout is stored
//   any              the job cannot go on     Stopping, in which the workers save by themselves
//   Stopping         they report the outcome  not kept; the job ends or falls back to a checkpoint
//
// docs/architecture.md describes the protocol. This is a part of JobState, which checks the callers
// first. A call that depends on other members returns DEADLINE_EXCEEDED, and is repeated.
class Recovery {
 public:
  // If the stored phase is MOVING, this begins a new generation, since the rendezvous is lost.
  Recovery(v1::Job& job, Revisions& revisions, Negotiations& negotiations, absl::Duration lease);

  absl::StatusOr<v1::RecoverResponse> Recover(const v1::RecoverRequest& request);
  absl::Status Drain(const v1::DrainRequest& request);
  // Forces members to join or leave if they have waited two leases for a step to end.
  void Advance(absl::Duration elapsed);

  void OnTrainerAttached(int rank);
  void OnStop(int rank, const v1::ReportRequest::Stop& stop);
  // Returns whether the member may leave the model now. The last one may have to stay for a save.
  bool OnLeave(int rank, const v1::ReportRequest::Leave& leave);
  // For a crash while the trainers start again from a checkpoint. Returns whether they do so anew.
  bool FallBackAgain(const std::string& reason);
  // Stops keeping the model if it has failed or been closed.
  void CheckModel();
  v1::JobView ViewFor(int rank) const;

  // These need a kept model.
  void OnWorkerEnded(int rank);
  void OnOtherModel(const std::string& name);
  void OnTrainerCrashed(int rank, const std::string& cause);
  // Counts a crash, and returns whether the member is restarted. If not, it is sent away or the job
  // stops.
  bool Restart(int rank);
  void Stop(const std::string& reason, v1::Keeping::AfterStop after = v1::Keeping::AFTER_STOP_END);
  bool stopping() const { return job_.keeping().phase() == v1::Keeping::PHASE_STOPPING; }
  // Whether every holder has reported in the present generation.
  bool settled() const;
  // Whether the member's trainer has finished with the model.
  bool HasDeparted(int rank) const;
  absl::Duration timeout() const;

 private:
  using Report = v1::RecoverRequest::CommitReport;

  v1::Keeping& keeping() { return *job_.mutable_keeping(); }
  const v1::Keeping& keeping() const { return job_.keeping(); }
  const Cells& cells() const {
    return negotiations_.FindInDefaultGroup(keeping().model_id())->cells();
  }
  bool IsHolder(int rank) const;
  // Whether all trainers, and with them all workers, end when one does.
  bool AllEndTogether() const;

  void EndGeneration(const std::string& cause);
  void OnFault(const v1::RecoverRequest& request);
  void BeginKeeping(const v1::Model& model, int64_t steps);
  absl::Status OnCommitReport(const v1::RecoverRequest& request);
  void Settle();
  void SettleLastCommit();
  // These two act on what the reports say of their senders, and may stop the job.
  void JudgeFailures();
  void JudgeExits();
  void Propose(const std::vector<int>& ranks);
  absl::Status OnReady(const v1::RecoverRequest& request);
  v1::RecoverResponse ResponseTo(const v1::RecoverRequest& request);

  void OnStopped(const v1::StopOutcome& outcome);
  void OnStateLost(int place, const std::string& cause);
  bool CanFallBack() const;
  void FailJob(const absl::Status& status, bool falls_back = false);
  void StopKeeping();

  v1::Job& job_;
  Revisions& revisions_;
  Negotiations& negotiations_;
  const absl::Duration lease_;
  Roster roster_{job_, revisions_};
  // These two are by rank, for the present generation. They need not be stored, since the workers
  // repeat their calls.
  std::map<int, v1::RecoverRequest> reports_;
  std::set<int> ready_;
  absl::Duration change_overdue_;
};

}  // namespace shardkeep
