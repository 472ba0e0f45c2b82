#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/types.h"
#include "common/sharding/plan.h"

namespace shardkeep {

// At ZeRO stage 3, keeps the arena's fetch slots filled with the sharded buckets that the trainer
// is about to read. It uses no socket, clock or thread.
//
// Unless a peer stalls, what it fetches depends only on the calls made here. So members that run
// the same loop fetch the same buckets, and their workers can gather them in collectives.
class FetchScheduler {
 public:
  enum class Mode {
    // Read from the owners, which needs no other trainer.
    kAlone,
    kTogether,  // Gather in a collective, whose result only the next vote confirms.
    kChecked,   // If all members want the bucket now, gather it and confirm the result at once.
  };

  class Worker {
   public:
    virtual ~Worker() = default;
    virtual absl::Status Fetch(int bucket, int slot, Mode mode) = 0;
    // Returns the outcome of the slot's latest fetch, or nothing if `timeout` passes first. The
    // timeout may be infinite only for a fetch that cannot wait for a peer's trainer. On a GPU, the
    // trainer's stream may wait in place of the host.
    virtual absl::StatusOr<std::optional<absl::Status>> AwaitFetch(int slot,
                                                                   absl::Duration timeout) = 0;
  };

  // How long a read waits for the other members before it reads from the owners alone. A peer may
  // be waiting for this trainer in one of the user's own collectives.
  static constexpr absl::Duration kPeerTimeout = absl::Seconds(2);

  FetchScheduler(const Plan& plan, Worker& worker)
      : plan_(plan), worker_(worker), slots_(plan.fetch_slots()) {}

  void SetPrefetch(bool prefetch) { prefetch_ = prefetch; }
  // Until the model has started, all fetches use Mode::kAlone.
  void SetStarted(bool started) { started_ = started; }

  // Returns the slot that holds the bucket. It is valid until the next call.
  absl::StatusOr<int> Acquire(int bucket, Purpose purpose);
  // Empties the slots. Call it when the weights may have changed.
  void Forget();
  void EndStep();

 private:
  struct Slot {
    std::optional<int> bucket;
    Mode mode = Mode::kAlone;
    bool stalled = false;  // Its fetch has timed out, and may still end at any time.
    uint64_t last_use = 0;
  };

  // Returns the bucket, followed by those that are expected to be read after it.
  std::vector<int> Window(int bucket, Purpose purpose);
  // Fetches the window, and returns the slot of its first bucket, or nothing if a fetch times out.
  absl::StatusOr<std::optional<int>> AcquireInRing(const std::vector<int>& window, Mode mode);
  absl::StatusOr<bool> AwaitIdle(int slot);
  absl::StatusOr<bool> IsStalled();
  absl::Status CheckFetched(int slot);
  absl::Status Fetch(int bucket, int slot, Mode mode);
  // The last slot is not part of the ring. It serves reads while the ring is stalled.
  int ring_size() const { return static_cast<int>(slots_.size()) - 1; }

  const Plan& plan_;
  Worker& worker_;
  bool prefetch_ = true;
  bool started_ = false;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  // The buckets that training has read in this step, and in the last, and our place in those.
  std::vector<int> trace_;
  std::vector<int> expected_;
  size_t cursor_ = 0;
};

}  // namespace shardkeep
