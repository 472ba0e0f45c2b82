#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/types.h"
#include "common/sharding/plan.h"

namespace shardkeep {

// Keeps the fetch slots filled with the sharded buckets that the trainer is about to read. It knows
// no socket, clock or thread.
//
// Unless a peer stalls, what it fetches depends only on the calls made here. Members that run the
// same loop thus fetch the same, and their workers can do it in collectives.
class FetchScheduler {
 public:
  enum class Company {
    kAlone,
    kTogether,  // In a collective, which only the next vote checks.
    kChecked,   // In a collective that all members confirm, if they all want one now.
  };

  class Worker {
   public:
    virtual ~Worker() = default;
    virtual absl::Status Fetch(int bucket, int slot, Company company) = 0;
    // Returns the outcome of the slot's latest fetch, or nothing if `patience` runs out first. Only
    // a fetch that is alone may be awaited without end. On a GPU it may be only the trainer's
    // stream that waits.
    virtual absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot,
                                                                   absl::Duration patience) = 0;
  };

  // How long a read waits for the other members before it goes to the owners alone. A peer may be
  // waiting for this trainer in some collective of the user's own.
  static constexpr absl::Duration kPatience = absl::Seconds(2);

  FetchScheduler(const Plan& plan, Worker& worker)
      : plan_(plan), worker_(worker), slots_(plan.fetch_slots()) {}

  void SetPrefetch(bool prefetch) { prefetch_ = prefetch; }
  // Until the model has started, all fetches are alone.
  void SetStarted(bool started) { started_ = started; }

  // Returns the slot that holds the bucket, until the next call.
  absl::StatusOr<int> Acquire(int bucket, Purpose purpose);
  // The weights may have changed.
  void Forget();
  void EndStep();

 private:
  struct Slot {
    std::optional<int> bucket;
    Company company = Company::kAlone;
    bool stalled = false;  // Its fetch has outlasted the patience, and may end at any time.
    uint64_t last_use = 0;
  };

  // The bucket, and those that are expected after it.
  std::vector<int> Window(int bucket, Purpose purpose);
  // Returns nothing if it stalls.
  absl::StatusOr<std::optional<int>> AcquireInRing(const std::vector<int>& window, Company company);
  absl::StatusOr<bool> AwaitIdle(int slot);
  absl::StatusOr<bool> IsStalled();
  absl::Status CheckFetched(int slot);
  absl::Status Fetch(int bucket, int slot, Company company);
  // The last slot is kept out of the ring, for when that has stalled.
  int ring_size() const { return static_cast<int>(slots_.size()) - 1; }

  const Plan& plan_;
  Worker& worker_;
  bool prefetch_ = true;
  bool started_ = false;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  // The buckets that training has read in this step and in the last, and the place in the second.
  std::vector<int> trace_;
  std::vector<int> expected_;
  size_t cursor_ = 0;
};

}  // namespace shardkeep
