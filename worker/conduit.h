#pragma once

#include "worker/step_context.h"

namespace shardkeep {

// Serves a conduit's requests, until something fails or the mailbox is closed. A conduit is
// negotiated like a model, but only swaps bytes between its members' arenas, for Session::Reshard.
absl::Status RunConduit(const StepContext& context);

}  // namespace shardkeep
