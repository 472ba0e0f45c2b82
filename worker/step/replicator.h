#pragma once

#include "common/base/mailbox.h"
#include "worker/peers/peer_group.h"
#include "worker/state/shard_set.h"

namespace shardkeep {

// Gives this member's twin all that it needs to apply the next commit, and takes the same from this
// member's ward. All members make the same calls.
class Replicator {
 public:
  // On a GPU the ward's gradients pass through `scratch`, on their way to the host.
  Replicator(ShardSet& shards, PeerGroup group, Lane& lane, std::span<std::byte> scratch,
             StageTimer timer);

  // NCCL connects two members at their first exchange, which should not be in a backward pass.
  void WarmUp();
  // The lane has reduced a bucket. If that is likely its `last` time in this step, a GPU sends it
  // on at once. A CPU waits for the vote, as it sends through a slot.
  absl::Status AfterReduction(int bucket, bool last);
  // Before the vote, with the buckets that have gradients. If they have been `changed` since their
  // reduction, all are sent again. Returns the ward's tracked state.
  absl::StatusOr<TrackedState> Replicate(const std::vector<int>& buckets, bool changed,
                                         const TrackedState& tracked);

  // These two are thread-safe.
  absl::Status Receive(v1::ReplicateRequest request);
  void Abort();

 private:
  absl::Status SwapGradients(int bucket);
  void Swap(std::span<const std::byte> outgoing, std::span<std::byte> incoming);
  absl::Status SendRest(const TrackedState& tracked);
  absl::Status TakeRest();

  ShardSet& shards_;
  const PeerGroup group_;
  Lane& lane_;
  const std::span<std::byte> scratch_;
  std::vector<bool> fresh_;  // By bucket: whether the twin has its present gradients.
  const StageTimer timer_;
  PeerClient peers_{group_.credentials};
  Mailbox<v1::ReplicateRequest> received_;
  TrackedState sent_;
  TrackedState twin_of_;
};

}  // namespace shardkeep
