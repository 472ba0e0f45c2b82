#pragma once

#include <filesystem>
#include <stop_token>

#include "absl/time/time.h"
#include "worker/checkpoint/destinations.h"
#include "worker/checkpoint/shard_writer.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// Writes one member's part of a checkpoint. It shares nothing with the model's thread.
struct CheckpointWriter {
  // The first member makes the folder, each writes its shard, and the first then publishes the
  // checkpoint and prunes older ones. Returns after that, or with the first failure of any member.
  // An injected `delay` passes between the making of the folder and the writing of the shard.
  absl::Status Write(Destinations& destinations, const std::string& directory,
                     absl::Duration delay);

  ShardWriter shard;
  std::shared_ptr<Snapshot> snapshot;
  CheckpointIndex index;  // Its list of shards is filled in by Write.
  std::string key;        // It tells this save's messages from those of others.
  std::filesystem::path folder;
  std::unique_ptr<DraftCheckpoint> draft;  // Only the first member has it.
  int keep_last;
  PeerGroup group;  // All members, whatever their parts.
  std::stop_token stop;
  int64_t bytes_written = 0;
};

}  // namespace shardkeep
