#pragma once

#include <memory>
#include <vector>

#include "worker/state/shard.h"
#include "worker/state/state_runs.h"

namespace shardkeep {

// A shard's values at one version, for a reader that goes through them once, in order. On a CPU
// they are read in place for as long as they last, and only what is left then is copied. A GPU
// copies all to pinned memory, beside the next forward and backward passes. Thread-safe.
class Snapshot {
 public:
  // Of the tensors that are `wanted`. The shard must be at rest. Weights that the trainer can write
  // are copied at once.
  static absl::StatusOr<std::shared_ptr<Snapshot>> Pin(
      std::shared_ptr<Shard> shard, Device& device, ShardVersion version,
      const std::function<bool(int tensor)>& wanted);

  Snapshot(std::shared_ptr<Shard> shard, Device& device, ShardVersion version,
           std::vector<StateRun> runs, std::unique_ptr<Buffer> spare);

  // The widest elements first.
  const std::vector<StateRun>& runs() const { return runs_; }
  // Returns the next run's values, which last until the next call.
  absl::StatusOr<std::span<const std::byte>> Next();

  // The shard is about to change. After the second, Next fails.
  void Unpin();
  void Abandon();

 private:
  void CopyOut(size_t run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Begins to copy those of the runs that are not copied yet, and are `chosen`.
  void Download(const std::function<bool(const StateRun&)>& chosen)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitDownloads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::span<std::byte> SpareFor(size_t run) const;

  Device& device_;
  const ShardVersion version_;
  const std::vector<StateRun> runs_;
  // In `spare_`, whose pages cost nothing on a CPU until they are used.
  std::vector<int64_t> offsets_;
  const std::unique_ptr<Buffer> spare_;
  absl::Mutex mutex_;
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);  // Null once it is no longer needed.
  std::vector<bool> copied_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte> buffer_ ABSL_GUARDED_BY(mutex_);
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Stream> downloads_ ABSL_GUARDED_BY(mutex_);  // While some are under way.
};

}  // namespace shardkeep
