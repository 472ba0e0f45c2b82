#pragma once

#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/base/ids.h"
#include "common/device/host_bridge.h"
#include "shardkeep/v1/peer.pb.h"
#include "worker/state/shard_store.h"

namespace shardkeep {

// Lets any thread read a store between two steps, and holds reads back during one. Thread-safe.
//
// A reader names the version that its trainer is at. The store may be behind that, but is never
// ahead, since the next step needs the reader's own vote. A kept model starts a new range of
// versions in each generation, so that nobody reads across a fault.
class VersionedReader {
 public:
  static absl::StatusOr<std::unique_ptr<VersionedReader>> Create(ShardStore& store, Device& device);

  static ShardVersion FirstVersionOf(uint64_t generation) { return ShardVersion{generation << 32}; }

  // Close stops reads of a version whose values are about to change. Open admits those of the next.
  void Close(ShardVersion version);
  void Open(ShardVersion version);
  // Declares that the store will never change again, so that no read waits any more.
  void Seal();

  // These fail with DEADLINE_EXCEEDED if the store does not reach the version within `timeout`.
  absl::StatusOr<std::string> Read(ShardVersion version, const v1::Range& range,
                                   absl::Duration timeout);
  absl::Status Read(ShardVersion version, const v1::Range& range, absl::Duration timeout,
                    std::span<std::byte> host);
  absl::StatusOr<v1::Values> Histories(ShardVersion version, absl::Duration timeout);
  absl::StatusOr<v1::ReadMetadataResponse> ReadMetadata(ShardVersion version, int chunk,
                                                        absl::Duration timeout);

  // Allocates what Write will need. Writing zeros to an array that does not exist needs nothing.
  absl::Status Reserve(const v1::Range& range, std::span<const std::byte> values);
  // Call this only while nobody reads.
  absl::Status Write(const v1::Range& range, std::span<const std::byte> values);
  // Like Write, but `source` is in the device's memory.
  absl::Status CopyIn(const v1::Range& range, const std::byte* source);
  // Calls ShardStore::Evacuate. Readers wait meanwhile.
  absl::Status Evacuate();

 private:
  VersionedReader(ShardStore& store, Device& device) : store_(store), stream_(device.NewStream()) {}

  absl::Status Await(ShardVersion version, absl::Duration timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ShardStore& store_;
  const std::unique_ptr<Stream> stream_;
  absl::Mutex mutex_;
  std::optional<HostBridge> bridge_;  // Used under the lock.
  ShardVersion version_ ABSL_GUARDED_BY(mutex_){};
  std::optional<ShardVersion> closed_ ABSL_GUARDED_BY(mutex_);
  bool sealed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep
