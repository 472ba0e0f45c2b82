// Decides which of a directory's checkpoints are a model's own, so that it never loads another's.
#pragma once

#include <filesystem>
#include <vector>

#include "common/checkpoint/index.h"

namespace shardkeep {

// The model that is looking for a checkpoint.
struct Seeker {
  CheckpointIndex model;  // Its name, tensors, parts, stages and lineage are set.
  bool foreign = false;   // It is of another framework than the checkpoint.
};

// Returns the checkpoints to try, in order. An error stands in the place of one whose manifest is
// damaged or unreadable, since that may be the model's own. If `path` is one checkpoint, the user
// has chosen it, and it is returned whatever its model's name.
//
// It is refused if there are only other models' checkpoints, since a model that has been renamed
// must not start afresh without a word.
absl::StatusOr<std::vector<absl::StatusOr<std::filesystem::path>>> ChooseCheckpoints(
    const std::filesystem::path& path, const Seeker& seeker);

}  // namespace shardkeep
