#pragma once

#include <map>
#include <string>
#include <tuple>

#include "absl/synchronization/mutex.h"
#include "common/checkpoint/index.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// What the workers of this process know of where their models' states come from. Loads write it,
// and saves of both kinds read it. Thread-safe.
class LineageTable {
 public:
  // Names one model on one worker, in all its generations.
  struct Key {
    static Key Of(const PeerGroup& group) {
      return {group.job, group.addresses[group.self], group.model};
    }
    bool operator<(const Key& other) const {
      return std::tie(job, worker, model) < std::tie(other.job, other.worker, other.model);
    }

    std::string job;
    std::string worker;
    ModelId model;
  };

  static LineageTable& Get();

  // Its run is zero until the members have agreed on one.
  v1::Lineage Find(const Key& key);
  void Store(const Key& key, v1::Lineage lineage);
  void NoteLoad(const Key& key, const CheckpointIndex& loaded);
  void Forget(const Key& key);

  // Notes a save of the model that `index` describes, which was opened at `opened_ns`. It is
  // refused if a model that no load could tell from this one is saving there side by side with it.
  absl::Status NoteSave(const Key& key, const CheckpointIndex& index, const std::string& directory,
                        int64_t opened_ns);

 private:
  struct Entry {
    v1::Lineage lineage;
    uint64_t likeness = 0;  // A digest of its name and tensors.
    int64_t loaded_ns = 0;
    std::map<std::string, int64_t> saved_ns;  // By directory.
  };

  absl::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
