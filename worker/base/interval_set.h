#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace shardkeep {

// The times from `start` up to, but not including, `end`.
struct Interval {
  int64_t start;
  int64_t end;
};

// A union of intervals. It forgets its earliest parts once it has more than kCapacity.
class IntervalSet {
 public:
  static constexpr size_t kCapacity = 1 << 14;

  // Returns the parts of `interval` that were not in the set before.
  std::vector<Interval> Add(Interval interval);
  // Returns the length of the part of `interval` that is in the set.
  int64_t Overlap(Interval interval) const;
  // Forgets the parts that have ended by `time`.
  void ForgetUntil(int64_t time) { parts_.erase(parts_.begin(), parts_.upper_bound(time)); }

 private:
  using Parts = std::map<int64_t, int64_t>;  // Maps each end to its start. No two overlap.

  Parts parts_;
};

}  // namespace shardkeep
