#pragma once

#include <deque>

#include "worker/shard_gate.h"

namespace shardkeep {

// Writes to a member's slices. Other members may be reading, and the step may yet be lost, so none
// takes effect before a commit.
class ShardEdits {
 public:
  using Writes = std::deque<v1::Write>;

  ShardEdits(ShardStore& store, ShardGate& gate) : store_(store), gate_(gate) {}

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
  ShardGate& gate_;
  Writes held_;
  Writes proposed_;
};

}  // namespace shardkeep
