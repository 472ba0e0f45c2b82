#pragma once

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// The all-gathers of sharded weights that all members run in a step. They are those that the first
// member's trainer asked for in the step before. It uses no network, clock or thread.
//
// Each is tied to a "tick": the start of a sync round, or the reduction of a bucket. All members go
// through the same ticks, and finish a tick's gathers before it, so they issue all collectives in
// one order whatever their trainers ask for.
class GatherSchedule {
 public:
  using Gathers = google::protobuf::RepeatedPtrField<v1::Gather>;
  static constexpr int kMostGathers = 1 << 18;

  // Records that the trainer wants `bucket` for training.
  void Note(int bucket) {
    if (wanted_.size() >= kMostGathers) return;
    v1::Gather& gather = *wanted_.Add();
    gather.set_tick(tick_);
    gather.set_bucket(bucket);
  }

  bool IsNext(int bucket) { return due_.begin() != EndOfTick() && due_.front().bucket() == bucket; }

  // Returns the buckets to gather now, of which `bucket` is the last, or nothing if it is not due
  // before the next tick.
  std::vector<int> Take(int bucket) {
    const auto end = EndOfTick();
    const auto found = std::find_if(
        due_.begin(), end, [&](const v1::Gather& gather) { return gather.bucket() == bucket; });
    return TakeUntil(found == end ? due_.begin() : found + 1);
  }

  // Returns the buckets that must be gathered before the next tick.
  std::vector<int> TakeRest() { return TakeUntil(EndOfTick()); }
  // Returns the same buckets as TakeRest, and then counts the tick.
  std::vector<int> Tick() {
    std::vector<int> rest = TakeRest();
    ++tick_;
    return rest;
  }
  // Whether the step before had more ticks than this one has had so far.
  bool goes_on() const { return tick_ < agreed_ticks_; }

  // Whether this trainer has asked for exactly what was on the schedule.
  bool was_followed() const {
    return std::ranges::equal(wanted_, agreed_, [](const v1::Gather& a, const v1::Gather& b) {
      return a.tick() == b.tick() && a.bucket() == b.bucket();
    });
  }
  // Returns what this trainer has asked for in the step.
  Gathers TakeWanted() { return std::exchange(wanted_, {}); }

  void BeginStep(const Gathers& agreed) {
    agreed_ = agreed;
    due_.assign(agreed.begin(), agreed.end());
    agreed_ticks_ = std::exchange(tick_, 0);
  }

 private:
  using Due = std::deque<v1::Gather>;

  Due::iterator EndOfTick() {
    return std::partition_point(due_.begin(), due_.end(),
                                [&](const v1::Gather& gather) { return gather.tick() <= tick_; });
  }
  std::vector<int> TakeUntil(const Due::iterator& end) {
    std::vector<int> buckets;
    for (auto gather = due_.begin(); gather != end; ++gather) buckets.push_back(gather->bucket());
    due_.erase(due_.begin(), end);
    return buckets;
  }

  int64_t tick_ = 0;
  Due due_;
  Gathers agreed_;
  int64_t agreed_ticks_ = 0;
  Gathers wanted_;
};

}  // namespace shardkeep
