#pragma once

#include <map>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/net/peer_client.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// A barrier among workers that also sums a few numbers, and at which a member can time out. It
// needs no device, and uses the same tree as the votes. Thread-safe.
//
// Either all members pass it, or none does. A member that has given up counts as never having come,
// and the others go on waiting for it.
class BarrierTree {
 public:
  using Sums = std::vector<double>;

  // A model has one barrier for sync rounds, and another that `confirms` broadcasts.
  BarrierTree(PeerGroup group, bool confirms);

  // Returns the sums over all members, or nothing if `timeout` passes first. One thread calls it.
  absl::StatusOr<std::optional<Sums>> Join(const Sums& own, absl::Duration timeout);
  // Like Join, but waits for the job's timeout, and then fails.
  absl::StatusOr<Sums> Await(const Sums& own);
  // Takes a child's arrival, and waits for the outcome.
  absl::StatusOr<v1::BarrierResponse> Relay(const v1::BarrierRequest& request);
  // Ends all waits, present and future.
  void Abort();

 private:
  struct Arrival {
    const v1::BarrierRequest& request;
    Deadline deadline;
    bool bound = false;  // It has been passed on, and so can no longer be withdrawn here.
    std::optional<v1::BarrierResponse> outcome = std::nullopt;
  };

  // Returns this subtree's request, or nothing if a child is still missing at the deadline.
  absl::StatusOr<std::optional<v1::BarrierRequest>> Collect(const Sums& own,
                                                            const Deadline& deadline);
  absl::StatusOr<v1::BarrierResponse> AskParent(const v1::BarrierRequest& request);
  void Release(const v1::BarrierResponse& outcome);
  // Returns the answer for a member that times out now, which lists who is missing.
  v1::BarrierResponse Failure() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const PeerGroup group_;
  const bool confirms_;
  std::vector<int> children_;
  PeerClient peers_{group_.credentials};

  absl::Mutex mutex_;
  uint64_t passed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int, Arrival*> arrivals_ ABSL_GUARDED_BY(mutex_);  // By member.
  v1::BarrierResponse last_failure_ ABSL_GUARDED_BY(mutex_);  // From this member's last Join.
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  bool joining_ ABSL_GUARDED_BY(mutex_) = false;  // This member is waiting for its children.
};

}  // namespace shardkeep
