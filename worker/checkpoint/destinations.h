#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/checkpoint/draft.h"
#include "worker/checkpoint/lineage_table.h"
#include "worker/peers/model_members.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {

// Returns what a worker's locks say of it.
DirectoryLock::Owner LockOwnerOf(const WorkerOptions& options, uint64_t run);

// The directories that a model saves into. The first member locks each against other jobs, and the
// last member holds the lock too, so that it outlasts the loss of either. All members call a
// method that votes together. Not thread-safe.
//
// A method fails if a vote has failed. If a directory cannot be used, the decision has a refusal.
class Destinations {
 public:
  struct Request {
    const std::string& directory;
    const ModelMembers& members;
    CheckpointIndex& index;  // It describes the model, and receives its lineage.
    bool kept = false;       // Whether the model is kept, so that its workers may all be new.
  };

  explicit Destinations(const WorkerOptions& options) : options_(options) {}
  ~Destinations();

  // Agrees on the directory and the lineage. It touches no file, unless all workers are new.
  absl::StatusOr<v1::Decision> Agree(const Request& request, const CastVote& vote);
  // The first member then begins the checkpoint, and once it has, the last one joins the lock.
  absl::StatusOr<std::unique_ptr<DraftCheckpoint>> BeginDraft(const std::string& directory,
                                                              const CheckpointIndex& index);
  void JoinLock(const std::string& directory, const CheckpointIndex& index);
  // Rehearses a save, with a few bytes from each member, and keeps the directory locked from then
  // on. If the directory is empty, it only makes sure that all members have given none.
  absl::StatusOr<v1::Decision> Probe(const Request& request, const CastVote& vote);

 private:
  enum class Role { kContender, kDeputy };

  absl::StatusOr<const DirectoryLock*> Hold(const std::string& directory, uint64_t run, Role role);

  const WorkerOptions& options_;
  const int64_t opened_ns_ = NowNs();
  std::optional<LineageTable::Key> key_;
  std::string probed_;
  std::vector<std::pair<std::string, std::unique_ptr<DirectoryLock>>> locks_;  // The oldest first.
};

}  // namespace shardkeep
