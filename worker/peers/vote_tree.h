#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/device/stream.h"
#include "worker/peers/peer_group.h"
#include "worker/protocol/committer.h"

namespace shardkeep {

// Casts this member's ballot in a vote of all members, and waits for the decision.
using CastVote = std::function<absl::StatusOr<v1::Decision>(v1::Ballot)>;

// Carries a Committer's ballots and decisions over gRPC. Thread-safe.
class VoteTree {
 public:
  // A thousand members are four levels deep.
  static constexpr int kFanOut = 8;

  // A model of several parts has one tree of all members, and another `within_part`.
  explicit VoteTree(PeerGroup group, bool within_part = false);

  static int ParentOf(int member) { return (member - 1) / kFanOut; }

  // Casts this member's ballot and waits for the decision. Adds to `span.peer_wait_ns`.
  absl::StatusOr<v1::Decision> Vote(v1::Ballot ballot, Span& span);
  // Takes a child's ballot and waits for the decision.
  absl::StatusOr<v1::Decision> Relay(const v1::Ballot& ballot);
  absl::Status Witness(const v1::Decision& decision);
  // Ends all waits, present and future, and returns the last commit that it has seen, or zero.
  CommitId Abort();

 private:
  absl::StatusOr<v1::Decision> AskParent(v1::Ballot ballot);
  absl::StatusOr<v1::Decision> Decide(const v1::Ballot& merged);

  const PeerGroup group_;
  const bool within_part_;
  PeerClient peers_{group_.credentials};
  absl::Mutex mutex_;
  Committer committer_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep
