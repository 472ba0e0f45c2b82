#pragma once

#include <cstdint>
#include <limits>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/sharding/division.h"

namespace shardkeep {

// Lets a member leave at any moment, without harming work that it has agreed to do, and without
// leaving its peers to wait for work that it has not. Thread-safe.
//
// All members go through the same sync rounds (see SyncHeader), of which the first opens the model.
// A member that has "settled" a round does all that follows from it (vote, update, broadcast), even
// if its trainer dies. When it leaves, its count of settled rounds is the limit for everyone.
class ExitBarrier {
 public:
  // Begin and Settle fail beyond the limit, with the reason that came with it. Each part of a model
  // counts its own rounds, from the last one that was `of_all_parts`.
  absl::Status Begin(bool of_all_parts = false) {
    const absl::MutexLock lock(&mutex_);
    begun_ = (of_all_parts ? begun_ | kSyncsOfAPart : begun_) + 1;
    return CheckLocked();
  }
  absl::Status Settle() {
    const absl::MutexLock lock(&mutex_);
    if (begun_ <= limit_) settled_ = begun_;
    return CheckLocked();
  }

  // Call this when another member has left after settling `syncs` rounds.
  void Limit(uint64_t syncs, const absl::Status& reason) {
    const absl::MutexLock lock(&mutex_);
    LimitLocked(syncs, reason);
  }
  // Call this when this member leaves. Returns the limit for the others.
  uint64_t Leave(const absl::Status& reason) {
    const absl::MutexLock lock(&mutex_);
    LimitLocked(settled_, reason);
    return settled_;
  }

  // Fails if the present round is beyond the limit, and so must be aborted.
  absl::Status Check() const {
    const absl::MutexLock lock(&mutex_);
    return CheckLocked();
  }

 private:
  absl::Status CheckLocked() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return begun_ > limit_ ? reason_ : absl::OkStatus();
  }
  void LimitLocked(uint64_t syncs, const absl::Status& reason)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (syncs >= limit_) return;
    limit_ = syncs;
    reason_ = reason;
  }

  mutable absl::Mutex mutex_;
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 1;
  uint64_t settled_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t limit_ ABSL_GUARDED_BY(mutex_) = std::numeric_limits<uint64_t>::max();
  absl::Status reason_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
