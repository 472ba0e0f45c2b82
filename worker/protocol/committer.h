#pragma once

#include <map>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/base/ids.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// One member's side of the votes that commit steps. It uses no network, clock or thread.
//
// Ballots are merged up a tree, its root decides, and the decision comes back down. A step commits
// only if nobody objects and all make the same claims. The root may have a witness: a member in
// another failure domain, which must have a copy of a commit before anyone else hears of it.
class Committer {
 public:
  // `children` are the ranks whose ballots pass through this member.
  Committer(GenerationId generation, int rank, std::vector<int> children, bool has_witness = false);

  // Casts this member's own ballot in the open vote.
  void Cast(v1::Ballot ballot);
  // Takes a child's ballot. Refuses one of another generation or vote, or from any other rank.
  absl::Status Receive(const v1::Ballot& ballot);

  // Returns the ranks that have not voted yet, which may include this member's.
  std::vector<int> Missing() const;
  // Returns the ballot for the parent. Call it once nobody is missing.
  v1::Ballot Merge() const;
  // Turns the root's merged ballot into the decision.
  static v1::Decision Decide(const v1::Ballot& merged);

  // The root asks whether a decision must go to the witness first, and notes when it has.
  bool NeedsWitness(const v1::Decision& decision) const;
  void Witnessed(const v1::Decision& decision) { witnessed_ = CommitId{decision.commit_id()}; }
  // The witness records a decision here. It later learns it like any other member.
  absl::Status Witness(const v1::Decision& decision);

  // Closes the open vote and opens the next.
  absl::Status Learn(const v1::Decision& decision);
  // Returns the decision on the latest closed vote, if that vote has this number.
  std::optional<v1::Decision> DecisionOn(uint64_t number) const;

  // Refuses all later decisions, and returns the last commit that it has seen, or zero.
  CommitId StopAccepting();

 private:
  const GenerationId generation_;
  const int rank_;
  const std::vector<int> children_;
  const bool has_witness_;
  uint64_t number_ = 0;
  CommitId witnessed_{};
  CommitId seen_{};
  bool stopped_ = false;
  std::map<int, v1::Ballot> ballots_;
  std::optional<v1::Decision> last_decision_;
};

}  // namespace shardkeep
