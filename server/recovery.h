#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/sharding/division.h"
#include "server/negotiations.h"

namespace shardkeep {

// Takes a job's kept model from one generation to the next: settles the outcome of the last vote,
// proposes who holds which shard, and stores that layout once the workers have their shards.
// docs/architecture.md describes the protocol. It is a part of JobState, which checks the callers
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

  // These need a kept model.
  void OnWorkerEnded(int rank);
  void OnOtherModel(const std::string& name);
  void OnTrainerCrashed(int rank, const std::string& cause);
  // Whether every holder has reported in the present generation.
  bool settled() const;
  // Counts a crash. After too many it returns false, and the job saves its state and stops.
  bool MayRestart(int rank);
  // Whether the member's trainer has finished with the model.
  bool HasDeparted(int rank) const;

  // Stops keeping the model if it has failed or been closed.
  void CheckModel();
  v1::JobView ViewFor(int rank) const;

 private:
  v1::Keeping& keeping() { return *job_.mutable_keeping(); }
  const v1::Keeping& keeping() const { return job_.keeping(); }
  const Cells& cells() const {
    return negotiations_.FindInDefaultGroup(keeping().model_id())->cells();
  }
  v1::RosterState RosterStateOf(int rank) const { return job_.members(rank).roster_state(); }
  void SetRosterState(int rank, v1::RosterState roster_state) {
    job_.mutable_members(rank)->set_roster_state(roster_state);
  }
  int CountInRosterState(v1::RosterState roster_state) const;
  bool Holds(const v1::Layout::Holder& holder) const;
  bool CanResize() const;
  int MinMembers() const;

  void EndGeneration(const std::string& cause);
  absl::Status OnFault(const v1::RecoverRequest& request);
  void BeginKeeping(const v1::Model& model, int64_t steps);
  void CallOffChanges(const std::string& cause);
  absl::Status OnCommitReport(const v1::RecoverRequest& request);
  absl::Status Admit(int rank);
  void Settle();
  std::vector<int> NextRanks();
  void Propose(const std::vector<int>& ranks);
  absl::Status OnReady(int rank);
  v1::RecoverResponse Response() const;

  void SaveAndStop(const std::string& reason);
  // Part of the state is gone. The job falls back to a checkpoint if it can, and fails otherwise.
  void OnStateLost(const std::string& reason);
  void FailJob(const absl::Status& status, bool falls_back = false);
  void StopKeeping();

  v1::Job& job_;
  Revisions& revisions_;
  Negotiations& negotiations_;
  const absl::Duration lease_;
  // These two are by rank, for the present generation. They need not be stored, since the workers
  // repeat their calls.
  std::map<int, v1::RecoverRequest> commit_reports_;
  std::set<int> ready_;
  absl::Duration change_overdue_;
};

}  // namespace shardkeep
