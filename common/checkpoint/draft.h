#pragma once

#include <filesystem>
#include <memory>
#include <stop_token>

#include "common/checkpoint/directory_lock.h"
#include "common/checkpoint/index.h"

namespace shardkeep {

// A checkpoint that is being written. Its folder has its final name from the start, and the
// manifest is what publishes it. The folder is removed if that has not happened when this is
// destroyed.
class DraftCheckpoint {
 public:
  // Removes the leftovers of earlier saves, and makes a new folder in the lock's directory.
  static absl::StatusOr<std::unique_ptr<DraftCheckpoint>> Begin(const DirectoryLock& lock,
                                                                int64_t steps);
  // Waits until a draft that another host has begun shows on this one. Call it before writing a
  // shard, so that a host with a disk of its own at that path is left with nothing.
  static absl::Status AwaitVisible(const std::filesystem::path& folder,
                                   const std::stop_token& stop = {});

  // Use Begin.
  explicit DraftCheckpoint(std::filesystem::path marker) : marker_(std::move(marker)) {}
  DraftCheckpoint(const DraftCheckpoint&) = delete;
  DraftCheckpoint& operator=(const DraftCheckpoint&) = delete;
  ~DraftCheckpoint();

  std::filesystem::path folder() const { return marker_.parent_path(); }

  // Waits until a file that another host has written into the folder shows here, whole.
  absl::Status AwaitShard(const FileSummary& shard) const;
  // Checks the shards, fills in `index.folder`, and makes the checkpoint durable.
  absl::Status Publish(CheckpointIndex& index);

 private:
  const std::filesystem::path marker_;
  bool published_ = false;
};

}  // namespace shardkeep
