#pragma once

#include <optional>

#include "shardkeep/v1/worker.pb.h"
#include "worker/agenda.h"
#include "worker/lane.h"
#include "worker/shard_store.h"

namespace shardkeep {

// Sums the members' gradients into their owners' slices, and keeps their norms.
class Reducer {
 public:
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(ShardStore& store, Device& device,
                                                         Lane& lane, StageTimer timer);

  // Adds every member's gradients for `bucket` to what its owners hold. This member's are at
  // `offset` in the arena, or are zeros.
  void Reduce(int bucket, std::optional<int64_t> offset, Completion done);

  // Applies a valid edit to this member's slices. `rounds` is how many have gone before it.
  void Apply(const v1::Edit& edit, int64_t rounds);

  // Waits for all reductions, and enters this member's part of the norms and users.
  void Measure(Agenda& agenda);
  // Replaces `agenda` by its sum over all members.
  absl::Status Share(Agenda& agenda);

  // Keeps later work from changing gradients that an update, up to `event`, still reads.
  void HoldUntil(std::shared_ptr<Event> event) { lane_.stream->Wait(std::move(event)); }

 private:
  Reducer(ShardStore& store, Lane& lane, StageTimer timer)
      : store_(store), lane_(lane), timer_(timer) {}

  // A reduce-scatter that moves half-precision values, and sums them in float32.
  void SumHalves(std::span<const float> send, float* sum);
  float* GradientOf(const ShardStore::OwnedPiece& piece) const;
  SumSquaresTask SquaresTaskFor(const ShardStore::OwnedPiece& piece) const;
  void Clamp(const v1::Edit& edit);

  ShardStore& store_;
  Lane& lane_;
  const StageTimer timer_;
  std::unique_ptr<Buffer> incoming_;  // One slice, for a sum that must be added to an earlier one.
  std::unique_ptr<Buffer> halves_;    // Every member's slice, under a reduce_dtype.
  std::unique_ptr<Buffer> squares_;   // By piece: of the values stored, before their scale.
  std::unique_ptr<Buffer> staging_;
};

}  // namespace shardkeep
