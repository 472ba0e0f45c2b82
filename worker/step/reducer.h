#pragma once

#include <optional>

#include "shardkeep/v1/worker.pb.h"
#include "worker/collectives/half_reduction.h"
#include "worker/collectives/lane.h"
#include "worker/protocol/sync_header.h"
#include "worker/state/shard_store.h"

namespace shardkeep {

// Sums the members' gradients into their owners' slices, and keeps their norms.
class Reducer {
 public:
  // Where this member's gradients for a bucket are.
  struct Source {
    std::optional<int64_t> offset;  // An offset in the arena. Without one they are zeros.
    bool resident = false;
    // Whether some member sends sums of several passes, which half precision would not hold.
    bool merged = false;
  };

  // All members call this together. HalfReduction::Create explains `hosts`.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(ShardStore& store, Device& device,
                                                         const std::vector<int>& hosts, Lane& lane,
                                                         StageTimer timer);

  // Adds every member's gradients for `bucket` to what its owners hold.
  void Reduce(int bucket, const Source& source, Completion done);
  // Carries out a valid edit. `rounds` counts the rounds of reductions before it.
  void Apply(const v1::Edit& edit, int64_t rounds);
  // Runs at most two tasks for each tensor or piece, and returns their results.
  std::vector<double> Fold(std::vector<FoldTask> tasks);

  // Waits for all reductions, and writes this member's squared norms and used tensors to `header`.
  void Measure(SyncHeader& header);
  // Replaces `header` by its sum over all members.
  absl::Status Share(SyncHeader& header);

  // Makes later work wait for `event`, until which an update still reads the gradients.
  void HoldUntil(std::shared_ptr<Event> event) { hold_ = std::move(event); }
  // Returns room for one slice, which other work on the lane may use between two reductions.
  std::span<std::byte> scratch() const { return incoming_->bytes(); }

 private:
  Reducer(ShardStore& store, Lane& lane, StageTimer timer)
      : store_(store), lane_(lane), timer_(timer) {}

  // Returns the lane's stream, after making it wait for the event of HoldUntil.
  Stream& stream();
  float* GradientOf(const ShardStore::OwnedPiece& piece) const;
  FoldTask SquaresTaskFor(const ShardStore::OwnedPiece& piece) const;
  void Clamp(const v1::Edit& edit);
  void Write(int tensor, int bucket);

  ShardStore& store_;
  Lane& lane_;
  const StageTimer timer_;
  std::unique_ptr<Buffer> incoming_;  // One slice, for a sum that must be added to an earlier one.
  std::unique_ptr<HalfReduction> halves_;
  std::shared_ptr<Event> hold_;
  std::unique_ptr<Buffer> squares_;  // Each piece's sum of squares, before its scale.
  std::unique_ptr<Buffer> folds_;
  std::unique_ptr<Buffer> staging_;
};

}  // namespace shardkeep
