#pragma once

#include <deque>

#include "worker/shard_gate.h"

namespace shardkeep {

// A trainer's writes to its member's slices, held until no member reads any more.
class ShardEdits {
 public:
  ShardEdits(ShardStore& store, ShardGate& gate) : store_(store), gate_(gate) {}

  // Fails if the write is not valid.
  absl::Status Hold(v1::Write write);
  // Those that fail, for lack of memory, are kept for the next call.
  absl::Status Apply();

  // Whether one has been applied that all members must match, since Conclude.
  bool need_matching() const { return need_matching_; }
  void Conclude() { need_matching_ = false; }

 private:
  absl::Status Restart(int tensor, const v1::History& history);

  ShardStore& store_;
  ShardGate& gate_;
  std::deque<v1::Write> held_;
  bool need_matching_ = false;
};

}  // namespace shardkeep
