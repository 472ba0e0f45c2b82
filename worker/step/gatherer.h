#pragma once

#include <span>

#include "worker/collectives/lane.h"
#include "worker/state/shard.h"

namespace shardkeep {

// Brings the owners' weights into every member's arena.
class Gatherer {
 public:
  Gatherer(Shard& shard, int self, std::span<Lane> lanes, StageTimer timer)
      : shard_(shard), store_(shard.store()), self_(self), lanes_(lanes), timer_(timer) {}

  // Gives all members the first member's values of a bucket that is not sharded.
  void AdoptFirstMember(int bucket);
  // `slices` has one equal slice for each member. Gives each the first member's values of its own,
  // as far as they lie within `part`.
  void Scatter(std::span<std::byte> slices, std::span<const std::byte> part);

  // Fills `target` with the owners' weights of a bucket, after its update and any reduction.
  void Gather(int bucket, std::byte* target, Completion done);
  // Shares the slices of `bucket` once `updated` is reached, and records its fence. Buckets take
  // the lanes in turn.
  void Broadcast(int bucket, std::shared_ptr<Event> updated, Completion done);

  // Waits for all broadcasts, and returns the first failure of any lane.
  absl::Status Drain();

 private:
  const Shard& shard_;
  const ShardStore& store_;
  const int self_;
  const std::span<Lane> lanes_;
  const StageTimer timer_;
  size_t turn_ = 0;
};

}  // namespace shardkeep
