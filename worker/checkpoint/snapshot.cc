#include "worker/checkpoint/snapshot.h"

#include "common/base/limits.h"

namespace shardkeep {

absl::StatusOr<std::shared_ptr<Snapshot>> Snapshot::Pin(std::shared_ptr<Shard> shard,
                                                        Device& device, ShardVersion version,
                                                        std::vector<StateRun> runs) {
  ShardStore& store = shard->store();
  int64_t bytes = 1;
  for (const StateRun& run : runs) bytes += run.bytes();
  auto spare = device.AllocateStaging(bytes);
  SK_RETURN_IF_ERROR(WithContext(
      absl::StrCat("a checkpoint needs ", bytes, " bytes of the host's memory"), spare.status()));
  auto snapshot = std::make_shared<Snapshot>(std::move(shard), device, version, std::move(runs),
                                             *std::move(spare));
  const auto writable = [&](const StateRun& run) {
    return run.range.array() == v1::Range::ARRAY_WEIGHTS && store.IsExposed(run.range.bucket()) &&
           !store.slice(run.range.bucket()).weights;
  };
  const absl::MutexLock lock(&snapshot->mutex_);
  if (store.plan().device() != DeviceKind::kCpu) {
    snapshot->Download(writable);
    snapshot->AwaitDownloads();
    snapshot->Download([](const StateRun&) { return true; });
  }
  for (size_t run = 0; run < snapshot->runs_.size(); ++run) {
    if (writable(snapshot->runs_[run])) snapshot->CopyOut(run);
  }
  return snapshot;
}

Snapshot::Snapshot(std::shared_ptr<Shard> shard, Device& device, ShardVersion version,
                   std::vector<StateRun> runs, std::unique_ptr<Buffer> spare)
    : device_(device),
      version_(version),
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
  AwaitDownloads();
  SK_RETURN_IF_ERROR(failure_);
  const size_t run = next_++;
  if (copied_[run]) return SpareFor(run);
  const std::span<std::byte> values = std::span(buffer_).first(runs_[run].bytes());
  SK_RETURN_IF_ERROR(
      shard_->reader().Read(version_, runs_[run].range, absl::ZeroDuration(), values));
  return values;
}

void Snapshot::Unpin() {
  const absl::MutexLock lock(&mutex_);
  AwaitDownloads();
  for (size_t run = next_; run < runs_.size() && shard_; ++run) CopyOut(run);
  shard_ = nullptr;
}

void Snapshot::Abandon() {
  const absl::MutexLock lock(&mutex_);
  AwaitDownloads();
  failure_.Update(Aborted("a fault has interrupted the checkpoint."));
  shard_ = nullptr;
}

void Snapshot::Download(const std::function<bool(const StateRun&)>& chosen) {
  downloads_ = device_.NewStream();
  // Runs that follow one another on both sides are one copy, or the stream's queue would fill up.
  ShardStore::Place source{};
  std::byte* target = nullptr;
  const auto issue = [&, &stream = *downloads_] {
    if (!source.offloaded) return stream.Copy({source.data, source.size}, target);
    stream.RunOnHost([source, target] { std::copy_n(source.data, source.size, target); });
  };
  const v1::Range* last = nullptr;
  for (size_t run = 0; run < runs_.size(); ++run) {
    if (copied_[run] || !chosen(runs_[run])) continue;
    copied_[run] = true;
    const v1::Range& range = runs_[run].range;
    const std::span<std::byte> spare = SpareFor(run);
    const ShardStore::Place place = shard_->store().Locate(range).value_or(ShardStore::Place{});
    if (place.data == nullptr) {
      std::ranges::fill(spare, std::byte{0});
    } else if (last != nullptr && last->array() == range.array() &&
               last->bucket() == range.bucket() && place.data == source.data + source.size &&
               spare.data() == target + source.size) {
      source.size += place.size;
    } else {
      issue();
      source = place;
      target = spare.data();
      last = &range;
    }
  }
  issue();
}

void Snapshot::AwaitDownloads() {
  if (!downloads_) return;
  downloads_ = nullptr;  // Destroying the stream drains it.
  failure_.Update(device_.Poll());
}

void Snapshot::CopyOut(size_t run) {
  if (copied_[run] || !failure_.ok()) return;
  copied_[run] = true;
  failure_ = shard_->reader().Read(version_, runs_[run].range, absl::ZeroDuration(), SpareFor(run));
}

std::span<std::byte> Snapshot::SpareFor(size_t run) const {
  return spare_->bytes().subspan(offsets_[run], runs_[run].bytes());
}

}  // namespace shardkeep
