#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/state/pending_writes.h"
#include "worker/state/restore_point.h"

namespace shardkeep {

// One copy of a member's slices, with all that is needed to apply commits to them. It knows no
// peer, so it survives a fault. Only its reader is thread-safe.
class Shard {
 public:
  // Receives each bucket whose weights change, and the event at which the arena has them.
  using Publisher = std::function<void(int bucket, std::shared_ptr<Event>)>;

  // ShardStore::Create explains `arena`.
  static absl::StatusOr<std::shared_ptr<Shard>> Create(Plan plan, int member, ShardStore::Role role,
                                                       const WorkerOptions& options,
                                                       Telemetry& telemetry,
                                                       const SharedArena& arena = {});
  ~Shard();

  ShardStore& store() { return *store_; }
  VersionedReader& reader() { return *reader_; }
  PendingWrites& pending_writes() { return *pending_writes_; }

  // Allocates private weights, so that the trainer can damage only a copy in the arena. They are
  // zeros until TakeArenaWeights fills them.
  absl::Status UsePrivateWeights();
  bool has_private_weights() const { return differences_ != nullptr; }
  void TakeArenaWeights();
  // Frees the private weights, which makes those in the arena the only ones again.
  void UseArenaWeights();
  // Compares the arena with the private weights, and proposes the differences as writes.
  absl::Status FindTrainerWrites();

  // Checks the commit, and allocates what it needs. No value changes.
  absl::Status Prepare(const v1::Step& step, SyncHeader& totals, ShardStore::Progress next);
  bool prepared() const { return pending_.has_value(); }
  // These two describe the prepared commit.
  bool finite() const { return pending_->update.finite; }
  std::vector<int> ChangingBuckets() const;

  // Applies the prepared commit. `done` is called, on another thread, once all slices are updated.
  absl::Status Apply(const Publisher& publish, std::function<void()> done);
  // Discards the prepared commit.
  void Withdraw();
  // Undoes the early commits since the last one that was not early.
  void RollBack() { restore_point_->Restore(); }
  // Returns the steps that it would then have.
  int64_t final_steps() const;
  // Calls ShardStore::Evacuate. It must have been rolled back.
  absl::Status Evacuate();
  void Drain() { updater_->Drain(); }
  // The events at which the latest commit is done with one bucket, and with all. Both may be null.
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
  std::unique_ptr<VersionedReader> reader_;
  std::optional<PendingWrites> pending_writes_;
  std::unique_ptr<Updater> updater_;
  std::optional<RestorePoint> restore_point_;
  std::optional<Pending> pending_;
  std::shared_ptr<Event> applied_;
  std::unique_ptr<Buffer> differences_;  // One flag for each bucket whose two copies differ.
  const std::unique_ptr<Stream> stream_;
  std::optional<HostBridge> bridge_;
};

}  // namespace shardkeep
