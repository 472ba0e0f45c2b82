#pragma once

#include <memory>
#include <vector>

#include "worker/state/shard.h"
#include "worker/state/state_runs.h"

namespace shardkeep {

// A shard's values at one version, for a reader that goes through them once, in order. On a CPU
// they are read in place until the next commit, and only the rest is then copied. A GPU copies them
// all to pinned memory, during the next forward and backward passes. Thread-safe.
class Snapshot {
 public:
  // Takes a snapshot of `runs`. No update may be running. Weights that the trainer
  // can write are copied at once.
  static absl::StatusOr<std::shared_ptr<Snapshot>> Pin(std::shared_ptr<Shard> shard, Device& device,
                                                       ShardVersion version,
                                                       std::vector<StateRun> runs);

  Snapshot(std::shared_ptr<Shard> shard, Device& device, ShardVersion version,
           std::vector<StateRun> runs, std::unique_ptr<Buffer> spare);

  // Returns the next run's values, which last until the next call.
  absl::StatusOr<std::span<const std::byte>> Next();

  // Call one of these before the shard changes. After Abandon, Next fails.
  void Unpin();
  void Abandon();

 private:
  void CopyOut(size_t run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Starts to copy the `chosen` runs that have not been copied yet.
  void Download(const std::function<bool(const StateRun&)>& chosen)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitDownloads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::span<std::byte> SpareFor(size_t run) const;

  Device& device_;
  const ShardVersion version_;
  const std::vector<StateRun> runs_;
  // Where each run lies in `spare_`, whose pages cost nothing on a CPU until they are used.
  std::vector<int64_t> offsets_;
  const std::unique_ptr<Buffer> spare_;
  absl::Mutex mutex_;
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);  // Null once it is no longer needed.
  std::vector<bool> copied_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte> buffer_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Stream> downloads_ ABSL_GUARDED_BY(mutex_);  // Set while copies are under way.
};

}  // namespace shardkeep
