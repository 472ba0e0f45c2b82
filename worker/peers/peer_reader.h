#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "worker/peers/peer_group.h"
#include "worker/state/versioned_reader.h"

namespace shardkeep {

// Reads any member's slices from its worker, which needs no trainer for that. Not thread-safe.
class PeerReader {
 public:
  // A member that is frozen is given up within `lease` of a call to Hurry.
  PeerReader(PeerGroup group, absl::Duration lease, VersionedReader& own)
      : group_(std::move(group)), lease_(lease), own_(own), versions_(group_.ranks.size()) {}

  absl::StatusOr<std::string> Read(int member, ShardVersion version, const v1::Range& range);
  // Waits until the member's slices are at the version, which they stay at until this one votes.
  absl::Status AwaitVersion(int member, ShardVersion version);
  // This member is about to vote.
  void ForgetVersions();

  // The group has failed, so a member that does not answer is not asked again. Thread-safe.
  void Hurry() { hurried_ = true; }
  // Nobody wants an answer any more. Thread-safe.
  void Abort() { peers_.Abort(); }

 private:
  absl::StatusOr<std::string> Ask(int member, ShardVersion version, const v1::Range& range);

  const PeerGroup group_;
  const absl::Duration lease_;
  VersionedReader& own_;
  PeerClient peers_{group_.credentials};
  std::vector<std::optional<ShardVersion>> versions_;  // By member.
  std::atomic<bool> hurried_ = false;
};

}  // namespace shardkeep
