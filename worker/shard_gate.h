#pragma once

#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "shardkeep/v1/peer.pb.h"
#include "worker/device/host_bridge.h"
#include "worker/shard_store.h"

namespace shardkeep {

// Lets any thread read a store between two steps. Thread-safe.
//
// A version is the number of steps that have been voted on. A reader names its trainer's. An owner
// may be behind that, but is never ahead, since the next step takes the reader's own vote. A kept
// model counts anew in each generation, so that nobody reads across a fault.
class ShardGate {
 public:
  static absl::StatusOr<std::unique_ptr<ShardGate>> Create(ShardStore& store, Device& device);

  static uint64_t FirstVersionOf(uint64_t generation) { return generation << 32; }

  // The values of `version` are about to change.
  void Close(uint64_t version);
  void Open(uint64_t version);
  // Nothing is changing, and nothing will.
  void Seal();

  // These fail with DEADLINE_EXCEEDED if the version is not there within `patience`.
  absl::StatusOr<std::string> Read(uint64_t version, const v1::Range& range,
                                   absl::Duration patience);
  absl::Status Read(uint64_t version, const v1::Range& range, absl::Duration patience,
                    std::span<std::byte> host);
  absl::StatusOr<v1::Values> Histories(uint64_t version, absl::Duration patience);
  absl::StatusOr<v1::RecallResponse> Recall(uint64_t version, int chunk, absl::Duration patience);

  // Allocates what Write will need. Zeros need no array that is not there yet.
  absl::Status Reserve(const v1::Range& range, std::span<const std::byte> values);
  // Only while nobody reads.
  absl::Status Write(const v1::Range& range, std::span<const std::byte> values);
  // The same, from the device's memory.
  absl::Status CopyIn(const v1::Range& range, const std::byte* source);
  // As in ShardStore. Readers wait meanwhile.
  absl::Status Evacuate();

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
