#pragma once

#include <optional>
#include <vector>

#include "worker/collectives/lane.h"
#include "worker/peers/layout_source.h"
#include "worker/state/shard_set.h"

namespace shardkeep {

// Fills the shards that are new in a layout, from the copies of the layout before it. On a GPU that
// goes over NCCL, except for a share that only a member who is leaving holds.
class StateMover {
 public:
  struct Side {
    const Plan& plan;
    const v1::Layout& layout;  // Of one shard group.
    const ShardSet* shards;    // This worker's, or null.
  };

  // Whether a holder of `to` has no use for what it has held in `from`, as an owner or as a twin.
  // All members come to the same answers.
  static bool IsNew(const v1::Layout& from, const v1::Layout& to, int place, ShardStore::Role role);

  // `self` is this worker's place in `to`. Its shards there have their histories.
  StateMover(Side from, Side to, int self, LayoutSource& source);

  // With a lane, all members call it together. Without one, all is read through the source.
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
  // To the holder at `place`. `target` is set if that is this worker.
  absl::Status Move(const Stretch& stretch, int place, Shard* target);
  absl::Status ReadThroughSource(const Stretch& stretch, Shard& target);
  // The place of a member that has a copy, which is `receiver` itself if it can be.
  std::optional<int> SenderOf(int old_member, int receiver) const;

  const Side from_;
  const Side to_;
  const int self_;
  LayoutSource& source_;
  std::vector<std::vector<int>> copies_;  // By old member: the new places that hold its share.
  // By new member: the places that lack its share.
  std::vector<std::vector<std::pair<int, ShardStore::Role>>> receivers_;
  std::vector<double> with_masters_;  // By tensor: how many members have some.
  Lane* lane_ = nullptr;
  std::unique_ptr<Buffer> staging_;  // NCCL sends from the GPU's memory, and twins have none.
  std::vector<std::byte> values_;
};

}  // namespace shardkeep
