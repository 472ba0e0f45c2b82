#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/state/pending_writes.h"
#include "worker/state/updater.h"

namespace shardkeep {

// One copy of a member's slices, with all that it takes to commit to them. It knows no peer, so it
// outlives a fault. Only its gate is thread-safe.
class Shard {
 public:
  // Gets each bucket whose weights change, and the event at which the arena has them.
  using Publisher = std::function<void(int bucket, std::shared_ptr<Event>)>;

  // `arena` is as in ShardStore.
  static absl::StatusOr<std::shared_ptr<Shard>> Create(Plan plan, int member, ShardStore::Role role,
                                                       const WorkerOptions& options,
                                                       Telemetry& telemetry,
                                                       const SharedArena& arena = {});
  ~Shard();

  ShardStore& store() { return *store_; }
  VersionedReader& reader() { return *shard_reader_; }
  PendingWrites& pending_writes() { return *pending_writes_; }

  // From now on the arena's weights are only a copy, which the trainer may spoil. The private ones
  // start as zeros.
  absl::Status GoPrivate();
  void TakeArenaWeights();
  // Undoes those two.
  void GoPublic();
  // Proposes what the trainer has changed in that copy as writes.
  absl::Status FindEdits();

  // Checks the commit, and allocates what it needs. No value changes.
  absl::Status Prepare(const v1::Step& step, SyncHeader& totals, ShardStore::Progress next);
  bool prepared() const { return pending_.has_value(); }
  // These two describe what is prepared.
  bool finite() const { return pending_->update.finite; }
  std::vector<int> ChangingBuckets() const;

  // Carries it out. `done` is called, on another thread, once all slices have their new values.
  absl::Status Apply(const Publisher& publish, std::function<void()> done);
  // Forgets it.
  void Withdraw();
  void Drain() { updater_->Drain(); }
  // The events at which the latest commits are done: with one bucket, and with all. They may be
  // null.
  const std::shared_ptr<Event>& UpdateOf(int bucket) const { return updater_->LatestOf(bucket); }
  const std::shared_ptr<Event>& applied() const { return applied_; }

 private:
  struct Pending {
    std::unique_ptr<v1::Step> step;  // `update` points into it.
    Updater::Prepared update;
    ShardStore::Progress next;
  };

  explicit Shard(Device& device) : device_(device), stream_(device.NewStream()) {}

  Device& device_;
  std::unique_ptr<ShardStore> store_;
  std::unique_ptr<VersionedReader> shard_reader_;
  std::optional<PendingWrites> pending_writes_;
  std::unique_ptr<Updater> updater_;
  std::optional<Pending> pending_;
  std::shared_ptr<Event> applied_;
  std::unique_ptr<Buffer> differences_;  // By bucket: whether its two copies differ.
  const std::unique_ptr<Stream> stream_;
  std::optional<HostBridge> bridge_;
};

}  // namespace shardkeep
