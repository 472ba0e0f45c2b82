#pragma once

#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Serves a reshard channel until something fails or the mailbox is closed. Such a channel is
// negotiated like a model, but only swaps bytes between its members' arenas, for Session::Reshard.
absl::Status RunReshardChannel(DataPlane& plane, ExitBarrier& exit_barrier,
                               const TrainerEndpoint& trainer, const StageTimer& timer);

}  // namespace shardkeep
