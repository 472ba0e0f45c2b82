#include "worker/state/restore_point.h"

namespace shardkeep {

ShardStore::Place RestorePoint::Locate(Key key) const {
  v1::Range range;
  range.set_bucket(key.first);
  range.set_array(static_cast<v1::Range::Array>(key.second));
  range.set_count(store_.plan().buckets()[key.first].slice_elements);
  return store_.Locate(range).value_or(ShardStore::Place{});
}

// An array that does not exist yet is all zeros when a later commit allocates and preserves it.
absl::Status RestorePoint::Reserve(const std::set<int>& buckets) {
  std::vector<Key> keys;
  std::vector<ShardStore::Place> originals;
  for (const int bucket : buckets) {
    for (int array = 0; array <= v1::Range::Array_MAX; ++array) {
      const Key key(bucket, array);
      if (copies_.contains(key) || Locate(key).data == nullptr) continue;
      keys.push_back(key);
      originals.push_back(Locate(key));
    }
  }
  if (keys.empty()) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(std::vector<ShardStore::Spare> spares, store_.AllocateSpares(originals));
  for (size_t i = 0; i < keys.size(); ++i) copies_.emplace(keys[i], std::move(spares[i]));
  return absl::OkStatus();
}

void RestorePoint::Begin() {
  if (progress_) return;
  progress_ = store_.progress();
  pasts_.resize(store_.plan().tensors());
  for (int index = 0; index < std::ssize(pasts_); ++index)
    pasts_[index] = store_.tensor(index).past;
}

void RestorePoint::Preserve(int bucket) {
  const auto end = copies_.lower_bound({bucket + 1, 0});
  for (auto copy = copies_.lower_bound({bucket, 0}); copy != end; ++copy) {
    if (!preserved_.insert(copy->first).second) continue;
    updater_.Copy(bucket, Locate(copy->first), copy->second.place);
  }
}

void RestorePoint::Release() {
  preserved_.clear();
  progress_.reset();
}

void RestorePoint::Restore() {
  if (!progress_) return;
  updater_.Drain();
  for (const Key& key : preserved_) updater_.Copy(key.first, copies_.at(key).place, Locate(key));
  updater_.Drain();
  for (int index = 0; index < std::ssize(pasts_); ++index)
    store_.tensor(index).past = pasts_[index];
  store_.progress() = *progress_;
  Release();
}

}  // namespace shardkeep
