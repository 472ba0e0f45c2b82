#pragma once

#include "common/base/mailbox.h"
#include "worker/peers/peer_group.h"
#include "worker/state/shard_set.h"

namespace shardkeep {

// Sends this member's twin all that it needs to apply the next commit, and receives the same for
// the twin shard that this member holds. All members make the same calls.
class Replicator {
 public:
  // On a GPU the incoming gradients pass through `scratch` on their way to the host.
  Replicator(ShardSet& shards, PeerGroup group, Lane& lane, std::span<std::byte> scratch,
             StageTimer timer);

  // NCCL connects two members at their first exchange, which should not be in a backward pass.
  void WarmUp();
  // Call this after each reduction. If it is likely the bucket's `last` in this step, a GPU sends
  // the gradients at once. A CPU waits for the vote, since it sends through a gradient slot.
  absl::Status AfterReduction(int bucket, bool last);
  // Call this before the vote, with the buckets that have gradients. If they have `changed` since
  // their reduction, all are sent again. `staged` lists the buckets with results from the trainers.
  // Returns the tracked state for the twin shard.
  absl::StatusOr<TrackedState> Replicate(const std::vector<int>& buckets, bool changed,
                                         const std::vector<int>& staged,
                                         const TrackedState& tracked);

  // These two are thread-safe.
  absl::Status Receive(v1::ReplicateRequest request);
  void Abort();

 private:
  absl::Status SwapGradients(int bucket);
  absl::Status SwapStaged(int bucket);
  void SwapSlices(int bucket, const Buffer& own, const Buffer& twins);
  void Swap(std::span<const std::byte> outgoing, std::span<std::byte> incoming);
  absl::Status SendRest(const TrackedState& tracked);
  absl::Status TakeRest();

  ShardSet& shards_;
  const PeerGroup group_;
  Lane& lane_;
  const std::span<std::byte> scratch_;
  std::vector<bool> fresh_;  // For each bucket, whether the twin has its present gradients.
  const StageTimer timer_;
  PeerClient peers_{group_.credentials};
  Mailbox<v1::ReplicateRequest> received_;
  TrackedState sent_;
  TrackedState twin_tracked_;
};

}  // namespace shardkeep
