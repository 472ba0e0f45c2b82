#pragma once

#include <deque>
#include <set>

#include "worker/state/versioned_reader.h"

namespace shardkeep {

// Holds writes to a member's slices until a commit. They cannot take effect sooner, since other
// members may be reading, and the step may yet be lost.
class PendingWrites {
 public:
  using Writes = std::deque<v1::Write>;

  PendingWrites(ShardStore& store, VersionedReader& reader) : store_(store), reader_(reader) {}

  // Keeps a write until some vote commits. Fails if it is not valid.
  absl::Status Hold(v1::Write write);
  // Keeps a write for the next vote only. It is dropped if that vote is refused.
  absl::Status Propose(v1::Write write);
  // Allocates what the writes need, and makes written histories visible to Tensor::next().
  absl::Status Reserve();
  absl::Status Apply();
  // Drops the proposed writes, after a vote that did not commit.
  void Withdraw();
  void Clear();

  // Returns the held and the proposed writes, in the order in which they are applied.
  std::array<const Writes*, 2> writes() const { return {&held_, &proposed_}; }
  // Returns the buckets that they change.
  std::set<int> Buckets() const;
  // Whether any held write is of a kind that every member must make.
  bool need_matching() const;

 private:
  absl::Status Check(const v1::Write& write);
  absl::Status Restart(int tensor, const v1::History& history);

  ShardStore& store_;
  VersionedReader& reader_;
  Writes held_;
  Writes proposed_;
};

}  // namespace shardkeep
