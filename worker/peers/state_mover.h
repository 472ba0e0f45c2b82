#pragma once

#include <optional>
#include <vector>

#include "worker/collectives/lane.h"
#include "worker/peers/layout_source.h"
#include "worker/state/shard_set.h"

namespace shardkeep {

// Fills the shards that are new in a layout from those of the previous layout. On GPUs the data
// moves over NCCL, except for a shard that only a departing member holds.
class StateMover {
 public:
  struct Side {
    const Plan& plan;
    const v1::Layout& layout;  // It covers one shard group.
    const ShardSet* shards;    // What this worker holds in it, or null.
  };

  // Whether the member at `place` in `to` needs a new shard for `role`, because the one that it
  // held in `from` does not fit. All members compute the same answers.
  static bool IsNew(const v1::Layout& from, const v1::Layout& to, int place, ShardStore::Role role);

  // `self` is this worker's place in `to`. Its shards there must have their histories already.
  StateMover(Side from, Side to, int self, LayoutSource& source);

  // With a lane, all members call this together. Without one, everything is read from the source.
  absl::Status Run(Device& device, Lane* lane);

 private:
  // Elements of one array that lie in one old slice and one new one.
  struct Stretch {
    int old_member;
    v1::Range old_range;
    v1::Range new_range;
  };

  absl::Status LearnWhichHaveMasters(Device& device);
  absl::Status MoveTensor(int tensor);
  // Moves a stretch to the member at `place`. `target` is set if that is this worker.
  absl::Status Move(const Stretch& stretch, int place, Shard* target);
  absl::Status ReadThroughSource(const Stretch& stretch, Shard& target);
  // Returns the place of a member that has a copy, and prefers `receiver` itself.
  std::optional<int> SenderOf(int old_member, int receiver) const;

  const Side from_;
  const Side to_;
  const int self_;
  LayoutSource& source_;
  std::vector<std::vector<int>> copies_;  // For each old shard, the new places that hold it.
  // For each new shard, the places that need it.
  std::vector<std::vector<std::pair<int, ShardStore::Role>>> receivers_;
  std::vector<double> with_masters_;  // For each tensor, how many pieces have master weights.
  Lane* lane_ = nullptr;
  std::unique_ptr<Buffer> staging_;  // NCCL sends from the GPU's memory, and twins have none.
  std::vector<std::byte> values_;
};

}  // namespace shardkeep
