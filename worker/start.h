#pragma once

#include "worker/step_context.h"

namespace shardkeep {

// Serves a trainer up to its Start, by which all members have the first member's weights.
absl::Status StartModel(const StepContext& context);

}  // namespace shardkeep
