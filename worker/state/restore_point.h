#pragma once

#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "worker/state/updater.h"

namespace shardkeep {

// Holds what early commits have overwritten in a store, so that a fault can take it back to the end
// of the last iteration. A bucket is copied just before it first changes. Not thread-safe.
class RestorePoint {
 public:
  RestorePoint(ShardStore& store, Updater& updater) : store_(store), updater_(updater) {}

  // Allocates what Preserve will need for these buckets. The memory stays for later iterations.
  absl::Status Reserve(const std::set<int>& buckets);
  // Notes the histories and the progress, unless it has since the last Release.
  void Begin();
  // Queues copies of a bucket's arrays ahead of its update, unless it has them already.
  void Preserve(int bucket);
  // Forgets all that it holds, since the iteration has ended.
  void Release();
  // Gives the store back all that it holds, and releases it.
  void Restore();
  // Call this only while it holds nothing.
  void Free() { copies_.clear(); }

  // The store's progress when it began, if it holds anything.
  const std::optional<ShardStore::Progress>& progress() const { return progress_; }

 private:
  using Key = std::pair<int, int>;  // A bucket, and one of its arrays.

  ShardStore::Place Locate(Key key) const;

  ShardStore& store_;
  Updater& updater_;
  std::map<Key, ShardStore::Spare> copies_;
  std::set<Key> preserved_;
  std::vector<ShardStore::Past> pasts_;
  std::optional<ShardStore::Progress> progress_;
};

}  // namespace shardkeep
