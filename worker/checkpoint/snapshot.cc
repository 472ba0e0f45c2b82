#include "worker/checkpoint/snapshot.h"

#include "common/limits.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<Snapshot>> Snapshot::Pin(std::shared_ptr<Shard> shard,
                                                        uint64_t version,
                                                        const std::function<bool(int)>& wanted) {
  ShardStore& store = shard->store();
  std::vector<StateRun> runs =
      RunsOf(store, [&](int tensor) { return store.tensor(tensor).past.history.moments; });
  std::erase_if(runs, [&](const StateRun& run) {
    return !wanted(run.tensor) || (run.range.array() == v1::Range::ARRAY_MASTERS &&
                                   !store.slice(run.range.bucket()).master);
  });
  std::ranges::stable_sort(runs, std::greater<>(),
                           [](const StateRun& run) { return SizeOf(run.dtype); });
  int64_t bytes = 1;
  for (const StateRun& run : runs) bytes += run.bytes();
  SK_ASSIGN_OR_RETURN(Mapping spare, Mapping::Private(bytes));
  auto snapshot =
      std::make_shared<Snapshot>(std::move(shard), version, std::move(runs), std::move(spare));
  const absl::MutexLock lock(&snapshot->mutex_);
  for (size_t run = 0; run < snapshot->runs_.size(); ++run) {
    const v1::Range& range = snapshot->runs_[run].range;
    if (range.array() == v1::Range::ARRAY_WEIGHTS && store.IsExposed(range.bucket()) &&
        !store.slice(range.bucket()).weights) {
      snapshot->CopyOut(run);
    }
  }
  return snapshot;
}

Snapshot::Snapshot(std::shared_ptr<Shard> shard, uint64_t version, std::vector<StateRun> runs,
                   Mapping spare)
    : version_(version),
      runs_(std::move(runs)),
      spare_(std::move(spare)),
      shard_(std::move(shard)),
      copied_(runs_.size()),
      buffer_(kMaxRangeElements * sizeof(float)) {
  int64_t offset = 0;
  for (const StateRun& run : runs_) offsets_.push_back(std::exchange(offset, offset + run.bytes()));
}

absl::StatusOr<std::span<const std::byte>> Snapshot::Next() {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(failure_);
  const size_t run = next_++;
  if (copied_[run]) return SpareFor(run);
  const std::span<std::byte> values = std::span(buffer_).first(runs_[run].bytes());
  SK_RETURN_IF_ERROR(shard_->gate().Read(version_, runs_[run].range, absl::ZeroDuration(), values));
  return values;
}

void Snapshot::Unpin() {
  const absl::MutexLock lock(&mutex_);
  for (size_t run = next_; run < runs_.size() && shard_; ++run) CopyOut(run);
  shard_ = nullptr;
}

void Snapshot::Abandon() {
  const absl::MutexLock lock(&mutex_);
  failure_.Update(Aborted("a fault has broken the checkpoint off."));
  shard_ = nullptr;
}

void Snapshot::CopyOut(size_t run) {
  if (copied_[run] || !failure_.ok()) return;
  copied_[run] = true;
  failure_ = shard_->gate().Read(version_, runs_[run].range, absl::ZeroDuration(), SpareFor(run));
}

std::span<std::byte> Snapshot::SpareFor(size_t run) const {
  return spare_.bytes().subspan(offsets_[run], runs_[run].bytes());
}

}  // namespace shardkeep
