#pragma once

#include <filesystem>
#include <stop_token>

#include "common/checkpoint/index.h"
#include "common/sharding/catalog.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// One member's part in writing one checkpoint. It needs nothing of the model's thread.
struct CheckpointWriter {
  // Writes this member's shard, and the first member then the manifest. Returns when the checkpoint
  // is whole, or with the first member's failure.
  absl::Status Write();

  std::shared_ptr<Snapshot> snapshot;
  std::vector<Catalog::Entry> entries;  // By the snapshot's tensor.
  TrackedState tracked;
  CheckpointIndex index;         // Without its shards.
  std::filesystem::path folder;  // The partial one.
  int keep_last;
  PeerGroup group;  // Of all parts.
  std::stop_token stop;
  int64_t bytes_written = 0;
};

}  // namespace shardkeep
