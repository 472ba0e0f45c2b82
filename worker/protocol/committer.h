#pragma once

#include <map>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "common/base/ids.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// One member's part in the votes of a generation. It knows no network, clock or thread.
//
// Ballots are merged up a tree, its root decides, and the decision comes back down. A step commits
// only if nobody objects and all make the same claims. A root with a witness, which is in another
// failure domain, tells nobody of a commit before that holds it.
class Committer {
 public:
  // `children` are the ranks whose ballots pass through this member.
  Committer(GenerationId generation, int rank, std::vector<int> children, bool has_witness = false);

  // Casts this member's own ballot in the open vote.
  void Cast(v1::Ballot ballot);
  // Takes a child's. Refuses one of another generation or vote, or from a stranger.
  absl::Status Receive(const v1::Ballot& ballot);

  // The ranks that have not voted yet, this member's among them.
  std::vector<int> Missing() const;
  // The ballot for the parent, once nobody is missing.
  v1::Ballot Merge() const;
  // What the root makes of its merged ballot.
  static v1::Decision Decide(const v1::Ballot& merged);

  // At the root: whether the decision must go to the witness first, and that it has arrived there.
  bool NeedsWitness(const v1::Decision& decision) const;
  void Witnessed(const v1::Decision& decision) { witnessed_ = CommitId{decision.commit_id()}; }
  // At the witness: holds the decision, which it will learn in the usual way.
  absl::Status Witness(const v1::Decision& decision);

  // Closes the open vote and opens the next.
  absl::Status Learn(const v1::Decision& decision);
  // The decision on the latest closed vote, if that has this number.
  std::optional<v1::Decision> DecisionOn(uint64_t number) const;

  // Takes no decision any more, and returns the last commit that it has seen, or zero.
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
