#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/device/stream.h"
#include "worker/base/interval_set.h"
#include "worker/base/stage.h"

namespace shardkeep {

// Records when each stage was busy and when the trainer was blocked. Where both hold, the time is
// "exposed". They may be added in any order, but a wait must come within kRecentSteps. Thread-safe.
class Timeline {
 public:
  // Over how many steps an overlap ratio is taken.
  static constexpr size_t kRecentSteps = 20;

  // How many entries are kept for a trace.
  static constexpr size_t kRecentEntries = 1 << 15;

  struct Entry {
    absl::string_view name;  // The name of a stage, "blocked" or "step".
    Span span;
    int64_t bytes = 0;
  };

  struct Totals {
    int64_t busy_ns = 0;  // Work that runs side by side in one stage counts once.
    int64_t exposed_ns = 0;
    int64_t peer_wait_ns = 0;
    int64_t bytes = 0;
  };

  void AddSpan(Stage stage, const Span& span, int64_t bytes);
  void AddTrainerWait(Interval wait);
  void EndStep(Interval step = {});

  Totals Read(Stage stage) const;
  // Returns 1 - exposed / busy over recent steps, or nothing if the stage was idle in them.
  std::optional<double> OverlapRatio(Stage stage) const;
  int64_t blocked_ns() const;
  // Returns the entries that ended at time `ns` or later.
  std::vector<Entry> Since(int64_t ns) const;

 private:
  struct StepStart {
    int64_t ns = 0;
    PerStage<Totals> totals;
  };

  void Note(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  PerStage<IntervalSet> busy_ ABSL_GUARDED_BY(mutex_);
  IntervalSet waits_ ABSL_GUARDED_BY(mutex_);
  PerStage<Totals> totals_ ABSL_GUARDED_BY(mutex_);
  int64_t blocked_ns_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // The start of each recent step, and of the present one.
  std::deque<StepStart> history_ ABSL_GUARDED_BY(mutex_){1};
};

}  // namespace shardkeep
