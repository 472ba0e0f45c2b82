#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/internal/bucket_fill.h"
#include "shardkeep/v1/gradients.pb.h"

namespace shardkeep {

// Takes gradients in whatever order backward makes them, writes them into the arena, and issues
// their buckets in the order that the group has agreed on. It knows no socket, clock or thread.
//
// A round is one reduction of some buckets. Which gradients share a round, and so the bits of the
// result, depends only on the calls made here, and never on timing or on overlap.
class GradientScheduler {
 public:
  class Worker : public BucketFill::Writer {
   public:
    // False if the round is postponed, which one that is patient never is.
    virtual absl::StatusOr<bool> BeginRound(const v1::BeginRound& round) = 0;
    virtual absl::Status Issue(int bucket, std::optional<int> slot,
                               const std::vector<int>& tensors) = 0;
    // Returns a copy in the host's memory, from which Write and Cast can read.
    virtual absl::StatusOr<Gradient> Spill(const Gradient& gradient, int64_t bytes) = 0;
    // Waits until `count` issued buckets have been reduced, or until later writes can be made
    // to wait for that. False if `patience` runs out first.
    virtual absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration patience) = 0;
  };

  // How long backward waits for a buffer before it keeps its gradients and goes on. A peer may be
  // waiting for this trainer in some collective of the user's own, and then waiting is deadlock.
  static constexpr absl::Duration kPatience = absl::Seconds(2);

  GradientScheduler(const Plan& plan, std::vector<bool> trainable, std::byte* arena,
                    Worker& worker);

  // These three take effect with the next backward pass.
  void SetTrainable(int tensor, bool trainable) { trainable_[tensor] = trainable; }
  void SetNoSync(bool no_sync) { no_sync_ = no_sync && plan_.has_resident_buffers(); }
  void SetOverlap(bool overlap) { overlap_ = overlap; }

  // The first gradient after EndPass begins a backward pass. `gradient` must have an owner.
  absl::Status Add(int tensor, const Gradient& gradient);
  absl::Status EndPass();
  // Finishes the rounds that have been announced, and keeps what merges with later passes.
  absl::Status CatchUp();
  // Issues every gradient that has been added.
  absl::Status Flush();
  // Drops all that have not been issued.
  void Abandon();

  // Call after Flush. Returns, once, the order in which backward completed the buckets.
  std::vector<int> EndStep();
  // Only between steps. The number of passes in the last decides which gradients share a round.
  int passes_in_last_step() const { return passes_in_last_step_; }
  void SetPassesInLastStep(int passes) { passes_in_last_step_ = passes; }
  void SetOrder(std::vector<int> order);

 private:
  struct Entry {
    BucketFill fill;
    int missing = 0;           // Gradients that the present pass may still bring.
    uint64_t issue_index = 0;  // Among all buckets ever issued; set when the round is announced.
  };
  struct Round {
    // Whether it uses the buckets' own buffers, which can merge passes, or the ring of slots.
    bool resident = false;
    bool released = false;  // Its buckets are issued as they complete.
    bool closed = false;    // It takes no more gradients.
    bool announced = false;
    // The workers have put it off. It is announced again when this trainer can wait without end.
    bool postponed = false;
    bool merged = false;           // It may have more than one gradient for a tensor.
    std::vector<bool> expected;    // By tensor.
    std::map<int, Entry> entries;  // By place in the order; issued ones are removed.
    std::set<int> unwritten;       // The places of entries that keep gradients.
  };

  // Whether passes add up in the buckets' own buffers until the step.
  bool merges_passes() const { return plan_.has_resident_buffers() && plan_.level() == Level::kOs; }
  absl::Status BeginPass();
  Round& OpenRound(bool resident);
  Entry& EntryOf(Round& round, int bucket);
  void Keep(Round& round, int tensor, const Gradient& gradient);

  // Writes and issues all that can be, waiting for buffers as long as `patience_` allows.
  absl::Status Pump();
  absl::Status Announce(Round& round);
  // While a peer holds things up, a GPU keeps only as many gradients as its slots would.
  absl::StatusOr<Gradient> KeptFormOf(int tensor, const Gradient& gradient);
  // Each returns whether it got anywhere.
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
  std::vector<int> place_;  // By bucket.
  enum class Learning { kNotBegun, kObserving, kObserved, kTold } learning_ = Learning::kNotBegun;
  std::vector<int> observed_;

  std::deque<Round> rounds_;
  // Gradients that the present pass's round cannot take, since their buckets may be gone: a
  // tensor's second, as under reentrant checkpointing, or one that was not expected.
  std::map<int, Gradient> late_;
  bool in_pass_ = false;
  // Level os reduces once a step, and overlaps that with the pass that was last a step ago.
  int passes_ = 0;
  int passes_in_last_step_ = 0;

  absl::Duration patience_ = kPatience;
  bool held_up_ = false;    // By a peer, at the end of the last Pump.
  int64_t held_bytes_ = 0;  // That have been kept on the device since.
  uint64_t issued_ = 0;
  std::vector<uint64_t> resident_free_at_;  // By bucket: the count of reduced buckets it takes.
};

}  // namespace shardkeep
