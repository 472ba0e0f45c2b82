#include "worker/checkpoint/lineage_table.h"

#include "common/base/clock.h"
#include "common/base/digest.h"

namespace shardkeep {

LineageTable& LineageTable::Get() {
  static auto* const table = new LineageTable;  // Threads may use it while the process exits.
  return *table;
}

v1::Lineage LineageTable::Find(const Key& key) {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() ? v1::Lineage() : found->second.lineage;
}

void LineageTable::Store(const Key& key, v1::Lineage lineage) {
  const absl::MutexLock lock(&mutex_);
  entries_[key].lineage = std::move(lineage);
}

void LineageTable::NoteLoad(const Key& key, const CheckpointIndex& loaded) {
  const absl::MutexLock lock(&mutex_);
  Entry& entry = entries_[key];
  Descend(entry.lineage, loaded);
  entry.loaded_ns = NowNs();
}

void LineageTable::Forget(const Key& key) {
  const absl::MutexLock lock(&mutex_);
  entries_.erase(key);
}

absl::Status LineageTable::NoteSave(const Key& key, const CheckpointIndex& index,
                                    const std::string& directory, int64_t opened_ns) {
  Digest likeness = Digest().AddText(index.model);
  for (const TensorSpec& tensor : index.tensors) {
    likeness.AddText(tensor.name).Add(static_cast<int>(tensor.dtype));
    for (const int64_t extent : tensor.shape) likeness.Add(extent);
  }
  const absl::MutexLock lock(&mutex_);
  Entry& own = entries_[key];
  // A model that was opened or loaded after the other's last save is merely its successor.
  const int64_t since_ns = std::max(opened_ns, own.loaded_ns);
  for (const auto& [other_key, other] : entries_) {
    const auto saved = other.saved_ns.find(directory);
    if (&other != &own && other_key.worker == key.worker && other.likeness == likeness.value() &&
        saved != other.saved_ns.end() && saved->second > since_ns) {
      return Refused("another model named \"", index.model,
                     "\", with the same tensors, saves into ", directory,
                     ", and a load could not tell their checkpoints apart. Give each ",
                     "model its own name or its own directory.");
    }
  }
  own.likeness = likeness.value();
  own.saved_ns[directory] = NowNs();
  return absl::OkStatus();
}

}  // namespace shardkeep
