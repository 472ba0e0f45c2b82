#pragma once

#include <optional>
#include <vector>

#include "worker/step_context.h"

namespace shardkeep {

// What makes this member's slices those of a checkpoint.
struct StagedLoad {
  std::vector<v1::Write> writes;
  int64_t steps;
};

// Answers Load, on all members together: finds the newest checkpoint that is whole, and reads this
// member's part of it. Nothing changes. Returns nothing if the trainer has been told why not.
absl::StatusOr<std::optional<StagedLoad>> StageLoad(const StepContext& context,
                                                    const v1::Load& load);

}  // namespace shardkeep
