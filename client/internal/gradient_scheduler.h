#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "client/internal/bucket_fill.h"
#include "client/internal/contributions.h"
#include "shardkeep/v1/gradients.pb.h"

namespace shardkeep {

// Takes gradients in whatever order backward produces them, and writes them into the arena. It
// issues their buckets, which hands them to the worker for reduction, in the order that the group
// has agreed on. It uses no socket, clock or thread.
//
// A round is one reduction of some buckets. Which gradients share a round, and so the bits of the
// result, depends only on the calls made here, and never on timing or on overlap.
class GradientScheduler {
 public:
  class Worker : public BucketFill::Writer {
   public:
    // Returns false if the workers postpone the round. They never postpone a blocking one.
    virtual absl::StatusOr<bool> BeginRound(const v1::BeginRound& round) = 0;
    virtual absl::Status Issue(int bucket, std::optional<int> slot,
                               const std::vector<int>& tensors) = 0;
    // Returns a copy in the host's memory, from which Write and Cast can read.
    virtual absl::StatusOr<Gradient> Spill(const Gradient& gradient, int64_t bytes) = 0;
    // Waits until `count` issued buckets have been reduced or, on a GPU, until the trainer's stream
    // can wait for that. Returns false if `timeout` passes first.
    virtual absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration timeout) = 0;
  };

  // How long backward waits for a free buffer before it goes on with its gradients still pending. A
  // peer may be waiting for this trainer in one of the user's own collectives, and then a longer
  // wait would deadlock.
  static constexpr absl::Duration kPeerTimeout = absl::Seconds(2);

  GradientScheduler(const Plan& plan, std::vector<bool> trainable, std::byte* arena,
                    Worker& worker);

  // These three take effect with the next backward pass.
  void SetTrainable(int tensor, bool trainable) { trainable_[tensor] = trainable; }
  void SetNoSync(bool no_sync) { no_sync_ = no_sync && plan_.has_resident_buffers(); }
  void SetOverlap(bool overlap) { overlap_ = overlap; }

  // The first gradient after EndPass begins a backward pass. `gradient` must have an owner.
  absl::Status Add(int tensor, const Gradient& gradient);
  absl::Status EndPass();
  // Ends the pass and issues all released rounds. Gradients that merge with later passes stay.
  absl::Status CatchUp();
  // Issues every gradient that has been added.
  absl::Status Flush();
  // Like Flush, before the sums are used or changed.
  absl::Status Settle();
  // Whether gradients have been added since then.
  bool has_unsettled() const { return unsettled_; }
  Contributions& contributions() { return contributions_; }
  // Drops the gradients that have not been issued.
  void Abandon();

  // Call it after Flush. After the first step that had a backward pass, it returns the order in
  // which that pass completed the buckets. Otherwise it returns nothing.
  std::vector<int> EndStep();
  // Call these only between steps. The last step's passes decide which gradients share a round.
  int passes_in_last_step() const { return passes_in_last_step_; }
  void SetPassesInLastStep(int passes) { passes_in_last_step_ = passes; }
  void SetOrder(std::vector<int> order);

 private:
  // Smaller gradients wait for others, since a write costs as much as thousands of elements do.
  static constexpr int64_t kBatchedElements = 1 << 16;

  struct Entry {
    BucketFill fill;
    int missing = 0;           // How many gradients the current pass may still bring.
    uint64_t issue_index = 0;  // Its number among all issued buckets, set by Announce.
  };
  struct Round {
    // Whether it uses the buckets' own buffers, which can merge passes, and not the ring of slots.
    bool resident = false;
    bool released = false;  // Its buckets are issued as they complete.
    bool closed = false;    // It takes no more gradients.
    bool announced = false;
    // The workers have postponed it. It is announced again once this trainer may block.
    bool postponed = false;
    bool merged = false;           // It may have more than one gradient for a tensor.
    std::vector<bool> expected;    // By tensor.
    std::map<int, Entry> entries;  // By position in the order, until they are issued.
    std::set<int> unwritten;       // The positions of the entries with pending gradients.
  };

  // Whether passes add up in the buckets' own buffers until the step.
  bool merges_passes() const { return plan_.has_resident_buffers() && plan_.level() == Level::kOs; }
  absl::Status BeginPass();
  Round& OpenRound(bool resident);
  Entry& EntryOf(Round& round, int bucket);
  // Returns whether that has completed a bucket.
  bool AddToRound(Round& round, int tensor, const Gradient& gradient);
  int64_t ElementsOf(int tensor) const;

  // Writes and issues as much as it can, waiting up to `timeout_` for each buffer.
  absl::Status Pump();
  absl::Status Announce(Round& round);
  // While a peer is late, gradients that do not fit the slots move from the GPU to the host.
  absl::StatusOr<Gradient> SpillIfBacklogged(int tensor, const Gradient& gradient);
  // Each of these returns whether it made progress.
  absl::StatusOr<bool> IssueNext(Round& round);
  absl::StatusOr<bool> WriteNext(Round& round);
  absl::StatusOr<bool> AwaitReduced(uint64_t count);
  BucketFill::Target BufferOf(const Round& round, int bucket, const Entry& entry) const;

  const Plan& plan_;
  std::byte* const arena_;
  Worker& worker_;
  std::vector<bool> trainable_;
  bool no_sync_ = false;
  bool overlap_ = true;

  std::vector<int> order_;
  std::vector<int> position_;  // By bucket.
  enum class Learning {
    kNotBegun,
    kObserving,
    kObserved,
    kReported
  } learning_ = Learning::kNotBegun;
  std::vector<int> observed_;

  Contributions contributions_{plan_};
  bool unsettled_ = false;
  std::deque<Round> rounds_;
  // Gradients that the current round cannot take, since their buckets may have been issued: a
  // tensor's second gradient, as under reentrant checkpointing, or one that was not expected.
  std::map<int, Gradient> late_;
  bool in_pass_ = false;
  // Level os reduces once a step, during the pass that was the last one in the previous step.
  int passes_ = 0;
  int passes_in_last_step_ = 0;

  int64_t batched_elements_ = 0;  // So many have been added since the last Pump.
  absl::Duration timeout_ = kPeerTimeout;
  bool held_up_ = false;    // The last Pump ended because a peer was late.
  int64_t held_bytes_ = 0;  // The bytes of the gradients that were added since then.
  uint64_t issued_ = 0;
  // By bucket, how many buckets must have been reduced before its own buffer is free.
  std::vector<uint64_t> resident_free_at_;
};

}  // namespace shardkeep
