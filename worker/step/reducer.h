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
    std::optional<int64_t> offset;  // In the arena. Without one they are zeros.
    bool resident = false;
    // Whether some member's are sums of several passes, which half precision would not hold.
    bool merged = false;
  };

  // `hosts` is as in HalfReduction. All members call it together.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(ShardStore& store, Device& device,
                                                         const std::vector<int>& hosts, Lane& lane,
                                                         StageTimer timer);

  // Adds every member's gradients for `bucket` to what its owners hold.
  void Reduce(int bucket, const Source& source, Completion done);
  // Applies a valid edit to this member's slices. `rounds` is how many have gone before it.
  void Apply(const v1::Edit& edit, int64_t rounds);

  // Waits for all reductions, and enters this member's part of the norms and users.
  void Measure(SyncHeader& header);
  // Replaces `agenda` by its sum over all members.
  absl::Status Share(SyncHeader& header);

  // Keeps its later work from touching gradients that an update, up to `event`, still reads.
  void HoldUntil(std::shared_ptr<Event> event) { hold_ = std::move(event); }
  // One slice, which other work on the lane may use between two reductions.
  std::span<std::byte> scratch() const { return incoming_->bytes(); }

 private:
  Reducer(ShardStore& store, Lane& lane, StageTimer timer)
      : store_(store), lane_(lane), timer_(timer) {}

  // The lane's, behind what holds it.
  Stream& stream();
  float* GradientOf(const ShardStore::OwnedPiece& piece) const;
  SumSquaresTask SquaresTaskFor(const ShardStore::OwnedPiece& piece) const;
  void Clamp(const v1::Edit& edit);

  ShardStore& store_;
  Lane& lane_;
  const StageTimer timer_;
  std::unique_ptr<Buffer> incoming_;  // One slice, for a sum that must be added to an earlier one.
  std::unique_ptr<HalfReduction> halves_;
  std::shared_ptr<Event> hold_;
  std::unique_ptr<Buffer> squares_;  // By piece: of the values stored, before their scale.
  std::unique_ptr<Buffer> staging_;
};

}  // namespace shardkeep
