#pragma once

#include <array>
#include <atomic>
#include <cmath>
#include <numeric>

#include "common/sharding/footprint.h"
#include "worker/base/timeline.h"

namespace shardkeep {

// It indexes arrays, and so is a plain enum.
enum Outcome { kCommitted, kSkipped, kRefused, kAborted, kOutcomes };

// All that a worker measures, summed over its models. Thread-safe.
class Telemetry {
 public:
  // Upper bounds, in seconds, of the histogram of step durations.
  static constexpr std::array kStepBounds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,
                                             1.0,   2.5,  5.0,   10.0, 30.0, 60.0, HUGE_VAL};

  void EndStep(Outcome outcome, Interval step) {
    timeline.EndStep(step);
    const double seconds = static_cast<double>(step.end - step.start) * 1e-9;
    // A fault has cost what the step after it takes beyond the step before it.
    const int64_t last_end = last_step_end_ns_.exchange(step.end);
    if (recoveries_by_last_step_.exchange(recoveries) != recoveries && last_end != 0) {
      const int64_t lost_ns = (step.end - last_end) - usual_step_ns_;
      recovery_seconds += static_cast<double>(std::max<int64_t>(lost_ns, 0)) * 1e-9;
    } else {
      usual_step_ns_ = step.end - step.start;
    }
    ++steps[outcome];
    size_t bin = 0;
    while (seconds > kStepBounds[bin]) ++bin;
    ++step_bins[bin];
    step_seconds += seconds;
  }

  Timeline timeline;
  std::array<std::atomic<int64_t>, kOutcomes> steps{};
  std::array<std::atomic<int64_t>, kStepBounds.size()> step_bins{};
  std::atomic<double> step_seconds = 0;
  std::array<std::atomic<int64_t>, kMemoryKinds> memory{};
  int64_t memory_total() const { return std::accumulate(memory.begin(), memory.end(), int64_t{0}); }
  std::atomic<int64_t> recoveries = 0;
  std::atomic<double> recovery_seconds = 0;
  std::atomic<int64_t> checkpoint_unix_seconds = 0;
  std::atomic<int64_t> checkpoint_step = 0;
  std::atomic<int64_t> checkpoint_failures = 0;
  std::atomic<int64_t> samples = 0;
  std::atomic<int64_t> tokens = 0;
  std::atomic<double> loss = NAN;
  std::atomic<int> pipeline_stage = -1;  // Unless a model has had several parts.

 private:
  std::atomic<int64_t> last_step_end_ns_ = 0;
  std::atomic<int64_t> usual_step_ns_ = 0;
  std::atomic<int64_t> recoveries_by_last_step_ = 0;
};

}  // namespace shardkeep
