// The parts of a save that are the same whether its members vote, or one of them leads it directly.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "common/checkpoint/draft.h"
#include "worker/peers/model_members.h"
#include "worker/state/state_runs.h"

namespace shardkeep {

// Writes one member's shard. It holds copies of all but the values, so the model may go on.
class ShardWriter {
 public:
  // Returns the values of each run in turn. They need last only until the next call.
  using Values = std::function<absl::StatusOr<std::span<const std::byte>>(const StateRun&)>;

  // `store` has the shard of `member`, which is this worker's own or its twin shard.
  ShardWriter(const ModelMembers& members, int member, ShardStore& store);

  // What goes into the file, the widest elements first. If several members hold the same values,
  // only the first writes them.
  const std::vector<StateRun>& runs() const { return runs_; }
  absl::StatusOr<v1::ShardReceipt> Write(const std::filesystem::path& folder,
                                         const Values& values) const;

 private:
  int member_;
  std::vector<StateRun> runs_;
  std::vector<std::string> keys_;  // By run.
  TrackedState tracked_;
};

// Returns an index with all that follows from the model and its members alone.
CheckpointIndex IndexOfModel(const ModelSpec& spec, const ModelMembers& members);
// Adds the histories of one part's tensors, from a serialized v1::Values.
void AddHistories(CheckpointIndex& index, const Catalog& catalog, int part,
                  const std::string& histories);
// Adds the shards, whose receipts are in the members' order, and publishes the checkpoint.
absl::Status PublishShards(DraftCheckpoint& draft, CheckpointIndex& index,
                           std::span<const v1::ShardReceipt> receipts);

}  // namespace shardkeep
