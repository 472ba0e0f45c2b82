#pragma once

#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Serves a trainer up to its Start message, and gives all members the first member's weights.
absl::Status StartModel(DataPlane& plane, ExitBarrier& exit_barrier,
                        const TrainerEndpoint& trainer);

}  // namespace shardkeep
