#pragma once

#include "common/sharding/route.h"
#include "worker/step/data_plane.h"

namespace shardkeep {

// Moves runs of elements between this member's slices and the trainers' buffers, one round at a
// time. All members of the shard group make the same calls, and each waits for its work.
class Router {
 public:
  Router(DataPlane& plane, StageTimer timer)
      : plane_(plane), store_(plane.store()), timer_(timer) {}

  // Fills the trainers' buffers. Gradients arrive averaged, and as their reader has scaled them.
  absl::Status Gather(std::span<const v1::Leg> legs);
  // Empties them into the masters or the weights or, if `staged`, beside those until a commit.
  absl::Status Scatter(std::span<const v1::Leg> legs, bool staged);

 private:
  using Run = RouteLayout::Run;

  std::span<std::byte> InBuffer(const Run& run) const {
    return store_.ArenaBytes(run.offset, run.bytes());
  }
  void Load(const Run& run);
  absl::StatusOr<std::byte*> HomeOf(const Run& run, bool staged);
  void Exchange(std::span<const Run> outgoing, std::span<const Run> incoming);
  absl::Status TimeAndAwait(const RouteLayout& layout, const std::function<void()>& enqueue);

  DataPlane& plane_;
  ShardStore& store_;
  const StageTimer timer_;
};

}  // namespace shardkeep
