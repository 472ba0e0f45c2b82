// Decides what a job that stops can save, from what its workers still hold. It needs no
// coordinator.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/base/ids.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

struct RescuePlan {
  uint64_t layout_generation;
  CommitId commit;
  std::vector<int> writers;  // By place in the layout: the rank that writes that shard.
};

// Returns the latest state of which every shard has a copy, or nothing if there is none. `sizes`
// has the number of members in each layout that may be chosen, and `holdings` is by rank.
std::optional<RescuePlan> PlanRescue(const std::map<uint64_t, int>& sizes,
                                     const std::map<int, v1::Holdings>& holdings);

}  // namespace shardkeep
