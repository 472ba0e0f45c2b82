#pragma once

#include <filesystem>
#include <stop_token>

#include "worker/checkpoint/shard_writer.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// Writes one member's part of a checkpoint. It shares nothing with the model's thread.
struct CheckpointWriter {
  // Writes this member's shard, after which the first member publishes the checkpoint and prunes
  // older ones. Returns when that is done, or with the first failure of any member.
  absl::Status Write();

  ShardWriter shard;
  std::shared_ptr<Snapshot> snapshot;
  CheckpointIndex index;  // Its list of shards is filled in by Write.
  std::filesystem::path folder;
  std::unique_ptr<DraftCheckpoint> draft;  // Only the first member has it.
  int keep_last;
  PeerGroup group;  // All members, whatever their parts.
  std::stop_token stop;
  int64_t bytes_written = 0;
};

}  // namespace shardkeep
