// A directory of checkpoints. Each is a folder step-STEPS-SERIAL, which ends in .partial until it
// is whole. One process at a time may change a directory.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// Lists the checkpoints, the last begun first. `path` may itself be a checkpoint.
absl::StatusOr<std::vector<std::filesystem::path>> ListCheckpoints(
    const std::filesystem::path& path);

// Makes the directory if need be, and returns a new partial folder in it.
absl::StatusOr<std::filesystem::path> BeginCheckpoint(const std::filesystem::path& directory,
                                                      int64_t steps);
// What a partial folder is called once it is whole.
std::filesystem::path FinalName(const std::filesystem::path& partial);

// Gives the folder that name. Then removes older partial folders and, unless `keep_last` is zero,
// all checkpoints but the newest `keep_last`. One that is visibly damaged does not count.
absl::Status PublishCheckpoint(const std::filesystem::path& partial, int keep_last);

}  // namespace shardkeep
