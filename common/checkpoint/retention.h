// Decides what is deleted from a directory of checkpoints. We delete only files that we wrote, and
// a checkpoint only once better ones are safe. Whatever is in doubt stays.
#pragma once

#include <filesystem>

#include "common/checkpoint/directory_lock.h"
#include "common/checkpoint/index.h"

namespace shardkeep {

// Removes what killed saves and removals have left in the lock's directory. Those of other runs
// that still hold the lock stay. The lock's own run must have no save under way.
void RemoveLeftovers(const DirectoryLock& lock);

// Removes the checkpoints that `newest`, which has just been published, has made redundant. They
// are the originals of its model and lineage, beyond the last `keep_last` that look whole. One with
// weights that are not finite never counts against one with finite weights.
void Prune(const std::filesystem::path& directory, const CheckpointIndex& newest, int keep_last);

}  // namespace shardkeep
