#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/checkpoint/draft.h"
#include "worker/peers/model_members.h"
#include "worker/state/shard.h"

namespace shardkeep {

// Writes a checkpoint without a data plane, a vote or a coordinator. One worker leads, and calls
// the holders of the shards by whatever means it has. The arguments must outlive the object.
class DirectSave {
 public:
  DirectSave(const WorkerOptions& options, const ModelSpec& spec, const ModelMembers& members);
  // Removes a checkpoint that has been begun and not finished.
  ~DirectSave();

  // On the leader. Returns the new checkpoint's folder. The object lives until Finish.
  absl::StatusOr<std::string> Begin(const std::string& directory, int64_t steps);
  // On any holder, on any thread. `member` is the shard's place in members.everyone(); it is this
  // worker's own or its twin shard (same part and shard group). The shard is drained and readable
  // at `version`. Returns an opaque receipt (checksum, histories, progress).
  absl::StatusOr<std::string> Write(const std::string& folder, int member,
                                    std::shared_ptr<Shard> shard, ShardVersion version) const;
  // On the leader, with one receipt for each member. Publishes, prunes nothing, and returns the
  // checkpoint's path.
  absl::StatusOr<std::string> Finish(const std::string& folder,
                                     const std::vector<std::string>& receipts);
  struct Newest {
    std::string path;
    int64_t steps = 0;
    bool own = false;  // This run has written it, or descends from it.
  };
  // Describes the newest checkpoint in `directory` that has this model's name and looks whole.
  Newest FindNewest(const std::string& directory) const;

 private:
  const WorkerOptions& options_;
  const ModelSpec& spec_;
  const ModelMembers& members_;
  std::unique_ptr<DirectoryLock> lock_;
  std::unique_ptr<DraftCheckpoint> draft_;
};

}  // namespace shardkeep
