#pragma once

#include <vector>

#include "worker/peers/model_members.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {

// What one member has read from a checkpoint, for a later commit to apply.
struct StagedLoad {
  v1::Loaded loaded;  // The trainer's answer. If it has an error, the rest means nothing.
  TrackedState tracked;
  std::vector<v1::Write> writes;  // They give this member's slices the checkpoint's values.
};

// Finds the model's newest checkpoint that is intact, and reads this member's part of it. All
// members call this together, and no shard changes.
absl::StatusOr<StagedLoad> StageLoad(const v1::Load& load, const ModelSpec& spec,
                                     const ModelMembers& members, ShardStore& store,
                                     const CastVote& vote);

}  // namespace shardkeep
