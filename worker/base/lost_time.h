#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "worker/base/interval_set.h"

namespace shardkeep {

// Counts the time that recoveries cost, which is that between two steps less the length of a usual
// one. It grows while a recovery lasts, and not only at its end. Thread-safe.
class LostTime {
 public:
  void BeginRecovery() {
    const absl::MutexLock lock(&mutex_);
    recovering_ = last_end_ns_ != 0;
  }
  void EndStep(Interval step) {
    const absl::MutexLock lock(&mutex_);
    total_ns_ = TotalAt(step.end);
    if (!std::exchange(recovering_, false)) usual_ns_ = step.end - step.start;
    last_end_ns_ = step.end;
  }

  bool recovering() const {
    const absl::MutexLock lock(&mutex_);
    return recovering_;
  }
  int64_t total_ns(int64_t now_ns) const {
    const absl::MutexLock lock(&mutex_);
    return TotalAt(now_ns);
  }

 private:
  int64_t TotalAt(int64_t now_ns) const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return total_ns_ + (recovering_ ? std::max<int64_t>(now_ns - last_end_ns_ - usual_ns_, 0) : 0);
  }

  mutable absl::Mutex mutex_;
  bool recovering_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t last_end_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t usual_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t total_ns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace shardkeep
