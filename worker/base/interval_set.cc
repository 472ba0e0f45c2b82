#include "worker/base/interval_set.h"

#include <algorithm>

namespace shardkeep {

std::vector<Interval> IntervalSet::Add(Interval interval) {
  std::vector<Interval> fresh;
  int64_t from = interval.start;
  for (auto part = parts_.upper_bound(from); part != parts_.end() && part->second < interval.end;
       ++part) {
    if (from < part->second) fresh.push_back({from, part->second});
    from = part->first;
  }
  if (from < interval.end) fresh.push_back({from, interval.end});
  for (const Interval& part : fresh) parts_[part.end] = part.start;
  while (parts_.size() > kCapacity) parts_.erase(parts_.begin());
  return fresh;
}

int64_t IntervalSet::Overlap(Interval interval) const {
  int64_t length = 0;
  for (auto part = parts_.upper_bound(interval.start);
       part != parts_.end() && part->second < interval.end; ++part) {
    length += std::min(part->first, interval.end) - std::max(part->second, interval.start);
  }
  return length;
}

}  // namespace shardkeep
