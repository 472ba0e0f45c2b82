#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/sharding/division.h"
#include "server/negotiations.h"

namespace shardkeep {

// Takes a job's kept model from one generation to the next: settles the last vote, proposes who
// holds what, and stores that once they do. docs/architecture.md describes the protocol.
// A part of JobState, which has checked the callers; its comment explains "waiting" results.
class Recovery {
 public:
  // A move that was under way begins again, since its rendezvous was not stored.
  Recovery(v1::Job& job, Revisions& revisions, Negotiations& negotiations, absl::Duration lease);

  absl::StatusOr<v1::RecoverResponse> Recover(const v1::RecoverRequest& request);
  absl::Status Drain(const v1::DrainRequest& request);
  // A change of members that no step's end has made room for is forced after two leases.
  void Advance(absl::Duration elapsed);

  void OnTrainerAttached(int rank);

  // These need a kept model.
  void OnWorkerEnded(int rank);
  void OnOtherModel(const std::string& name);
  void OnTrainerCrashed(int rank, const std::string& cause);
  // Whether every holder has reported in the present generation.
  bool settled() const;
  // Notes a crash. False if that is one too many, and the job saves its state and stops.
  bool MayRestart(int rank);
  // Whether the member's trainer has finished with the model.
  bool HasDeparted(int rank) const;

  // Notices that the model has failed or been closed.
  void Review();
  v1::JobView News(int rank) const;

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
  int Floor() const;

  // Ends the present generation.
  void Raise(const std::string& cause);
  absl::Status OnFault(const v1::RecoverRequest& request);
  void Begin(const v1::Model& model, int64_t steps);
  void CallOffChanges(const std::string& cause);
  absl::Status OnCommitReport(const v1::RecoverRequest& request);
  absl::Status Admit(int rank);
  void Settle();
  std::vector<int> NextRanks();
  void Propose(const std::vector<int>& ranks);
  absl::Status OnReady(int rank);
  v1::RecoverResponse Response(bool wants_directory) const;

  void SaveAndStop(const std::string& reason);
  void Lose(const std::string& reason);
  void Fall(const absl::Status& status, bool falls_back = false);
  void End();

  v1::Job& job_;
  Revisions& revisions_;
  Negotiations& negotiations_;
  const absl::Duration lease_;
  // Not stored, as the workers repeat their calls. By rank, for the present generation.
  std::map<int, v1::RecoverRequest> commit_reports_;
  std::set<int> ready_;
  absl::Duration change_overdue_;
};

}  // namespace shardkeep
