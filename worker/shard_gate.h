#pragma once

#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "shardkeep/v1/worker.pb.h"
#include "worker/device/host_bridge.h"
#include "worker/shard_store.h"

namespace shardkeep {

// Lets any thread read a store between two steps. Thread-safe.
//
// A version is the number of steps that have been voted on. A reader names its trainer's. An owner
// may be behind that, but is never ahead, since the next step takes the reader's own vote.
class ShardGate {
 public:
  static absl::StatusOr<std::unique_ptr<ShardGate>> Create(ShardStore& store, Device& device);

  // The values of `version` are about to change.
  void Close(uint64_t version);
  void Open(uint64_t version);
  // Nothing is changing, and nothing will.
  void Seal();

  // These fail with DEADLINE_EXCEEDED if the version is not there within `patience`.
  absl::StatusOr<std::string> Read(uint64_t version, const v1::Range& range,
                                   absl::Duration patience);
  absl::StatusOr<v1::Values> Histories(uint64_t version, absl::Duration patience);

  // Only while nobody reads.
  absl::Status Write(const v1::Range& range, const std::string& values);
  // The same, from the device's memory.
  absl::Status CopyIn(const v1::Range& range, const std::byte* source);

 private:
  ShardGate(ShardStore& store, Device& device) : store_(store), stream_(device.NewStream()) {}

  absl::Status Await(uint64_t version, absl::Duration patience)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ShardStore& store_;
  const std::unique_ptr<Stream> stream_;
  absl::Mutex mutex_;
  std::optional<HostBridge> bridge_;  // Used under the lock.
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<uint64_t> closed_ ABSL_GUARDED_BY(mutex_);
  bool sealed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep
