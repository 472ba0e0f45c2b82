#pragma once

#include <deque>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "worker/device/stream.h"
#include "worker/interval_set.h"
#include "worker/stage.h"

namespace shardkeep {

// When each stage was busy and when the trainer was blocked. Exposed time is where the two meet;
// they may be told in any order. Thread-safe.
class Timeline {
 public:
  // Over how many steps an overlap ratio is taken.
  static constexpr size_t kRecentSteps = 20;

  struct Totals {
    int64_t busy_ns = 0;  // Work that runs side by side in one stage counts once.
    int64_t exposed_ns = 0;
    int64_t peer_wait_ns = 0;
    int64_t bytes = 0;
  };

  void AddSpan(Stage stage, const Span& span, int64_t bytes);
  void AddTrainerWait(Interval wait);
  void EndStep();

  Totals Read(Stage stage) const;
  // 1 - exposed / busy over recent steps; nothing if the stage was not busy in them.
  std::optional<double> OverlapRatio(Stage stage) const;

 private:
  mutable absl::Mutex mutex_;
  PerStage<IntervalSet> busy_ ABSL_GUARDED_BY(mutex_);
  IntervalSet waits_ ABSL_GUARDED_BY(mutex_);
  PerStage<Totals> totals_ ABSL_GUARDED_BY(mutex_);
  // The totals at the start of each recent step, and of the present one.
  std::deque<PerStage<Totals>> history_ ABSL_GUARDED_BY(mutex_){1};
};

}  // namespace shardkeep
