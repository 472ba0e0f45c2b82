#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "worker/peers/peer_group.h"
#include "worker/state/versioned_reader.h"

namespace shardkeep {

// Reads any member's slices from its worker, without involving its trainer. Not thread-safe.
class PeerReader {
 public:
  // A read from a frozen member fails within `lease` of a call to StopRetrying.
  PeerReader(PeerGroup group, absl::Duration lease, VersionedReader& own)
      : group_(std::move(group)), lease_(lease), own_(own), versions_(group_.ranks.size()) {}

  absl::StatusOr<std::string> Read(int member, ShardVersion version, const v1::Range& range);
  // Waits until the member's slices reach `version`. They stay there until this member votes.
  absl::Status AwaitVersion(int member, ShardVersion version);
  // Call this before this member votes.
  void ForgetVersions() { versions_.assign(versions_.size(), std::nullopt); }

  // After this, a member that does not answer is not asked again. Thread-safe.
  void StopRetrying() { stop_retrying_ = true; }
  // Cancels all reads, present and future. Thread-safe.
  void Abort() { peers_.Abort(); }

 private:
  absl::StatusOr<std::string> Ask(int member, ShardVersion version, const v1::Range& range);

  const PeerGroup group_;
  const absl::Duration lease_;
  VersionedReader& own_;
  PeerClient peers_{group_.credentials};
  std::vector<std::optional<ShardVersion>> versions_;  // By member.
  std::atomic<bool> stop_retrying_ = false;
};

}  // namespace shardkeep
