// Monotonic time, which is the same in all processes of a host.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace shardkeep {

// Reads CLOCK_MONOTONIC.
inline int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Deadline {
 public:
  explicit Deadline(absl::Duration length) : length_(length), start_ns_(NowNs()) {}

  absl::Duration length() const { return length_; }
  absl::Duration elapsed() const { return absl::Nanoseconds(NowNs() - start_ns_); }
  absl::Duration left() const { return std::max(length_ - elapsed(), absl::ZeroDuration()); }
  bool passed() const { return left() == absl::ZeroDuration(); }

 private:
  absl::Duration length_;
  int64_t start_ns_;
};

// Spaces out the polls of something that cannot be waited for: closely at first, and never by more
// than a small part of the time that has passed.
class Backoff {
 public:
  void Pause() const {
    const absl::Duration passed = absl::Nanoseconds(NowNs() - start_ns_);
    absl::SleepFor(std::clamp(passed / 64, absl::Microseconds(5), absl::Milliseconds(2)));
  }

 private:
  int64_t start_ns_ = NowNs();
};

}  // namespace shardkeep
