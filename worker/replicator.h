#pragma once

#include "common/mailbox.h"
#include "worker/holding.h"
#include "worker/peer_group.h"

namespace shardkeep {

// Before a vote, gives this member's twin all that it needs to apply the commit, and takes the same
// from this member's ward.
class Replicator {
 public:
  Replicator(Holding& holding, PeerGroup group, Lane& lane, StageTimer timer)
      : holding_(holding), group_(std::move(group)), lane_(lane), timer_(timer) {}

  // All members call it together, with the buckets that have gradients. Returns the ward's
  // tracked state.
  absl::StatusOr<TrackedState> Replicate(const std::vector<int>& buckets,
                                         const TrackedState& tracked);

  // These two are thread-safe.
  absl::Status Receive(v1::MirrorRequest request);
  void Abort();

 private:
  absl::Status SwapGradients(int bucket);
  absl::Status SendRest(const TrackedState& tracked);
  absl::Status TakeRest();

  Holding& holding_;
  const PeerGroup group_;
  Lane& lane_;
  const StageTimer timer_;
  PeerClient peers_{group_.credentials};
  Mailbox<v1::MirrorRequest> received_;
  TrackedState sent_;
  TrackedState wards_;
};

}  // namespace shardkeep
