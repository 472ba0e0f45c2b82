#pragma once

#include <prometheus/histogram.h>

#include <array>
#include <atomic>
#include <cmath>
#include <numeric>

#include "common/base/clock.h"
#include "common/sharding/footprint.h"
#include "shardkeep/v1/job.pb.h"
#include "worker/base/lost_time.h"
#include "worker/base/timeline.h"

namespace shardkeep {

// How a step has ended. This is a plain enum, since it indexes arrays.
enum Outcome { kCommitted, kSkipped, kRefused, kAborted, kOutcomes };

// Everything that a worker measures, summed over its models. Thread-safe.
class Telemetry {
 public:
  void EndStep(Outcome outcome, Interval step) {
    timeline.EndStep(step);
    step_seconds.Observe(static_cast<double>(step.end - step.start) * 1e-9);
    lost_time.EndStep(step);
    ++steps[outcome];
  }

  void NoteRequest() {
    ++requests_;
    waiting_heard_ns_ = 0;
  }
  // The trainer says that it has been blocked for so long.
  void NoteWaiting(absl::Duration length) {
    waiting_since_ns_ = NowNs() - absl::ToInt64Nanoseconds(length);
    waiting_heard_ns_ = NowNs();
  }
  v1::Progress progress() const {
    constexpr absl::Duration kRepeatedWithin = absl::Seconds(3);
    v1::Progress progress;
    progress.set_steps(committed_steps);
    progress.set_requests(requests_);
    if (absl::Nanoseconds(NowNs() - waiting_heard_ns_) < kRepeatedWithin) {
      progress.set_waiting_ms(
          absl::ToInt64Milliseconds(absl::Nanoseconds(NowNs() - waiting_since_ns_)));
    }
    return progress;
  }

  Timeline timeline;
  std::atomic<int64_t> committed_steps = 0;  // Of the model that was last at work.
  std::array<std::atomic<int64_t>, kOutcomes> steps{};
  prometheus::Histogram step_seconds{prometheus::Histogram::BucketBoundaries{
      0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60}};
  std::array<std::atomic<int64_t>, kMemoryKinds> memory{};
  int64_t memory_total() const { return std::accumulate(memory.begin(), memory.end(), int64_t{0}); }
  std::atomic<int64_t> recoveries = 0;
  LostTime lost_time;
  const int64_t start_ns = NowNs();
  std::atomic<int64_t> coordinator_heard_ns = start_ns;
  std::atomic<int64_t> cold_starts = 0;  // These two count the trainers that have attached.
  std::atomic<int64_t> spare_starts = 0;
  std::atomic<int64_t> checkpoint_began_ns = 0;  // It is 0 unless one is being written.
  std::atomic<int64_t> checkpoint_unix_seconds = 0;
  std::atomic<int64_t> checkpoint_step = 0;
  std::atomic<int64_t> checkpoint_failures = 0;
  struct {
    std::atomic<int64_t> readers = 0;
    std::atomic<int64_t> pulls = 0;
    std::atomic<int64_t> sent_bytes = 0;
    std::atomic<int64_t> dropped = 0;
    std::atomic<int64_t> memory_bytes = 0;
  } feed;
  std::atomic<int64_t> samples = 0;
  std::atomic<int64_t> tokens = 0;
  std::atomic<double> loss = NAN;
  std::atomic<int> pipeline_stage = -1;  // It stays -1 until a model has several parts.

 private:
  std::atomic<uint64_t> requests_ = 0;
  std::atomic<int64_t> waiting_since_ns_ = 0;
  std::atomic<int64_t> waiting_heard_ns_ = 0;
};

}  // namespace shardkeep
