#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/revisions.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// Decides which members belong to a job that keeps a model: who joins, who leaves, and who is sent
// away. Its changes take effect with the next layout. It is a part of Recovery.
class Roster {
 public:
  Roster(v1::Job& job, Revisions& revisions) : job_(job), revisions_(revisions) {}

  v1::RosterState StateOf(int rank) const { return job_.members(rank).roster_state(); }
  // Whether members wait to join or leave.
  bool changing() const;
  // The members of the next layout, ascending. They include lost ones that must be replaced.
  std::vector<int> NextRanks() const;

  absl::Status Admit(int rank);
  absl::Status Drain(const v1::DrainRequest& request);
  // Removes a member whose worker has ended, unless it must be replaced. Returns whether it has.
  bool RemoveIfSpare(int rank, bool has_finished);
  void CallOffChanges(const std::string& cause);
  // Makes the proposal's members the active ones. Those that are new are on probation.
  void AdoptProposal();
  void EndProbation();

  // Sends a member away if it has joined the running job, and returns whether it has.
  bool DismissJoiner(int rank, const std::string& reason);
  // Sends away all members that are on probation, and returns whether there are any.
  bool DismissNewcomers(const std::string& reason);

  // Leaves only the holders of the stored layout active, and returns them.
  std::vector<int> Close();

 private:
  void Set(int rank, v1::RosterState state) { job_.mutable_members(rank)->set_roster_state(state); }
  int Count(v1::RosterState state) const;
  bool CanResize() const;
  int MinMembers() const;
  // After a member has left, ends the probation of newcomers without which too few would remain.
  void KeepNeededNewcomers();

  v1::Job& job_;
  Revisions& revisions_;
};

}  // namespace shardkeep
