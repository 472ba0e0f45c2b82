#pragma once

#include <functional>

#include "worker/state/shard_store.h"

namespace shardkeep {

// Waits until the GPU has done what the trainer gave it before the fence, or until `check` fails.
// It waits on the host: a stream that waited for a trainer which then died might never go on.
absl::Status AwaitFence(const WorkerOptions& options, const ShardStore& store, int fence,
                        const std::function<absl::Status()>& check);

}  // namespace shardkeep
