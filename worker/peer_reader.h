#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "worker/shard_gate.h"
#include "worker/vote_tree.h"

namespace shardkeep {

// Reads any member's slices from its worker, which needs no trainer for that. Not thread-safe.
class PeerReader {
 public:
  // A member that is frozen is given up within `lease` of a call to Hurry.
  PeerReader(VoteTree::Options group, absl::Duration lease, ShardGate& own);
  ~PeerReader();

  absl::StatusOr<std::string> Read(int member, uint64_t version, const v1::Range& range);
  // Waits until the member's slices are at the version, which they stay at until this one votes.
  absl::Status AwaitVersion(int member, uint64_t version);
  // This member is about to vote.
  void ForgetVersions();

  // The group has failed, so a member that does not answer is not asked again. Thread-safe.
  void Hurry() { hurried_ = true; }

 private:
  struct Peer;
  absl::StatusOr<std::string> Ask(int member, uint64_t version, const v1::Range& range);

  const VoteTree::Options group_;
  const absl::Duration lease_;
  ShardGate& own_;
  std::vector<Peer> peers_;
  std::atomic<bool> hurried_ = false;
};

}  // namespace shardkeep
