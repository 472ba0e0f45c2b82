// Finds the checkpoints in a directory, which may hold anything else as well.
#pragma once

#include <filesystem>
#include <vector>

#include "common/checkpoint/folder.h"
#include "common/checkpoint/index.h"

namespace shardkeep {

struct StoredCheckpoint {
  enum class Kind {
    kOriginal,  // It is as we published it, though its directory may have moved.
    kLinked,    // It is an original that a symbolic link leads to, or that consists of such links.
    kCopy,      // A user has given it its name, so its serial means nothing.
  };

  std::filesystem::path path;
  FolderName name;
  Kind kind = Kind::kOriginal;
  bool found_damaged = false;  // It has failed a checksum.
  absl::StatusOr<CheckpointIndex> index;
};

// Lists the checkpoints, the newest first. That includes damaged and unreadable ones, but not
// unfinished ones.
absl::StatusOr<std::vector<StoredCheckpoint>> ListCheckpoints(
    const std::filesystem::path& directory);

// Returns the highest serial that we have given out there, or zero.
absl::StatusOr<int64_t> LastSerial(const std::filesystem::path& directory);

// Checks that the checkpoint is not known to be damaged, that its shards have their sizes, and that
// they can be read. Reading all of them would cost as much as writing them. Fails as ReadAt does.
absl::Status CheckLooksWhole(const StoredCheckpoint& checkpoint);

}  // namespace shardkeep
