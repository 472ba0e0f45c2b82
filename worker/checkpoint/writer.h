#pragma once

#include <filesystem>
#include <stop_token>

#include "common/checkpoint/index.h"
#include "common/sharding/catalog.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// Writes one member's part of a checkpoint. It shares nothing with the model's thread.
struct CheckpointWriter {
  // Writes this member's shard, after which the first member writes the manifest. Returns when the
  // checkpoint is complete, or with the first failure of any member.
  absl::Status Write();

  std::shared_ptr<Snapshot> snapshot;
  std::vector<Catalog::Entry> entries;  // One for each tensor of the snapshot.
  TrackedState tracked;
  CheckpointIndex index;         // Its list of shards is filled in by Write.
  std::filesystem::path folder;  // The checkpoint's folder, under its temporary name.
  int keep_last;
  PeerGroup group;  // All members, whatever their parts.
  std::stop_token stop;
  int64_t bytes_written = 0;
};

}  // namespace shardkeep
