#pragma once

#include <deque>

#include "worker/state/versioned_reader.h"

namespace shardkeep {

// Writes to a member's slices. Other members may be reading, and the step may yet be lost, so none
// takes effect before a commit.
class PendingWrites {
 public:
  using Writes = std::deque<v1::Write>;

  PendingWrites(ShardStore& store, VersionedReader& reader)
      : store_(store), shard_reader_(reader) {}

  // Keeps a write until a commit. Fails if it is not valid.
  absl::Status Hold(v1::Write write);
  // The same, for one vote only.
  absl::Status Propose(v1::Write write);
  // Allocates for them all, and lets the tensors' next() see them.
  absl::Status Reserve();
  absl::Status Apply();
  // The vote has not committed.
  void Withdraw();
  void Clear();

  // The two kinds, in the order in which they are applied.
  std::array<const Writes*, 2> writes() const { return {&held_, &proposed_}; }
  // Whether there is one that all members must match.
  bool need_matching() const;

 private:
  absl::Status Check(const v1::Write& write);
  absl::Status Restart(int tensor, const v1::History& history);

  ShardStore& store_;
  VersionedReader& shard_reader_;
  Writes held_;
  Writes proposed_;
};

}  // namespace shardkeep
