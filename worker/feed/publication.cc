#include "worker/feed/publication.h"

#include <map>

#include "common/base/clock.h"
#include "common/base/digest.h"
#include "common/checkpoint/index.h"
#include "common/checkpoint/safetensors.h"
#include "common/device/cpu_device.h"
#include "common/sharding/patch.h"
#include "worker/state/state_runs.h"

namespace shardkeep {
namespace {

// The commit's update may still be running. The wait for it is cut into parts, so that a fault
// never waits long for the lock.
constexpr absl::Duration kWaitForUpdate = absl::Minutes(1);
constexpr absl::Duration kWaitUnderLock = absl::Milliseconds(20);

void Fill(google::protobuf::RepeatedField<int64_t>* field, const std::vector<int64_t>& numbers) {
  field->Add(numbers.begin(), numbers.end());
}

v1::FeedLayout::Tensor TensorLike(const StoredTensor& stored) {
  v1::FeedLayout::Tensor tensor;
  tensor.set_name(stored.name);
  tensor.set_dtype(stored.dtype);
  Fill(tensor.mutable_shape(), stored.shape);
  return tensor;
}

v1::FeedLayout::Tensor TensorOf(const Catalog& catalog, const Catalog::Entry& entry) {
  const TensorSpec& spec = catalog.tensors[entry.tensor];
  v1::FeedLayout::Tensor tensor = TensorLike(AsStoredTensor(spec));
  for (const std::string& alias : spec.aliases) tensor.add_aliases(PlainName(alias));
  tensor.set_unit(static_cast<int>(SizeOf(spec.dtype)));
  tensor.set_order(entry.tensor);
  Fill(tensor.mutable_extents(), spec.shape);
  Fill(tensor.mutable_strides(), spec.strides);
  if (entry.piece >= 0) {
    Fill(tensor.mutable_piece_origin(), catalog.pieces[entry.tensor][entry.piece].origin);
    Fill(tensor.mutable_piece_extents(), catalog.pieces[entry.tensor][entry.piece].shape);
  }
  return tensor;
}

}  // namespace

absl::Status Publication::CopyWeights() {
  for (Deadline deadline(kWaitForUpdate);;) {
    if (abandoned_) Abandon();
    const absl::MutexLock lock(&mutex_);
    if (!source_.shard) return failure_;
    const absl::Status status = ranges_ ? CopyNextRun() : LayOutWeights();
    if (status.ok()) deadline = Deadline(kWaitForUpdate);
    if (!absl::IsDeadlineExceeded(status) || deadline.passed()) failure_ = status;
    if (!failure_.ok() || copied_ == ranges_->size()) source_.shard = nullptr;
  }
}

void Publication::Abandon() {
  abandoned_ = true;
  const absl::MutexLock lock(&mutex_);
  if (source_.shard) failure_ = Aborted("a fault has interrupted the copy.");
  source_.shard = nullptr;
}

absl::Status Publication::CopyNextRun() {
  SK_RETURN_IF_ERROR(
      source_.shard->reader().Read(version, (*ranges_)[copied_], kWaitUnderLock, values_[copied_]));
  ++copied_;
  return absl::OkStatus();
}

absl::Status Publication::LayOutWeights() {
  const Catalog& catalog = source_.members->catalog();
  const std::vector<Catalog::Entry>& entries = source_.members->entries();
  // If several members hold the same values, only the first publishes them.
  const auto is_published = [&](int tensor) {
    return source_.members->cell().shard_group() == 0 && entries[tensor].first &&
           !catalog.tensors[entries[tensor].tensor].name.ends_with('>');
  };
  std::vector<StateRun> runs = RunsOf(source_.shard->store(), [](int) { return 0; });
  std::erase_if(runs, [&](const StateRun& run) {
    return run.range.array() != v1::Range::ARRAY_WEIGHTS || !is_published(run.tensor);
  });
  int64_t bytes = 1;
  for (const StateRun& run : runs) bytes += run.bytes();
  if (!memory_ || std::ssize(memory_->bytes()) != bytes) {
    memory_ = nullptr;
    // The job comes first, so half of what is free stays so.
    if (2 * bytes * source_.members->on_this_host() > CpuDevice().FreeBytes()) {
      return Exhausted("a worker's host has too little memory for a copy of ", bytes,
                       " bytes of weights. Give it more, or use fewer subscribers.");
    }
    SK_ASSIGN_OR_RETURN(Mapping memory, Mapping::Private(bytes));
    memory_ = std::make_unique<Mapping>(std::move(memory));
  }
  std::map<int, int> places;  // In the layout, by this member's tensor.
  const auto place_of = [&](int tensor) {
    const auto [found, is_new] = places.emplace(tensor, layout_.tensors_size());
    if (is_new) *layout_.add_tensors() = TensorOf(catalog, entries[tensor]);
    return found->second;
  };
  ranges_.emplace();
  std::span<std::byte> room = memory_->bytes();
  for (const StateRun& run : runs) {
    ranges_->push_back(run.range);
    AddRun(place_of(run.tensor), run.tensor_offset, room.first(run.bytes()));
    room = room.subspan(run.bytes());
  }
  for (int tensor = 0; tensor < std::ssize(entries); ++tensor) {
    const int whole = entries[tensor].tensor;
    if (whole >= 0 && catalog.tensors[whole].elements() == 0) place_of(tensor);
  }
  return absl::OkStatus();
}

void Publication::AddBuffers() {
  const ModelMembers& holders = *source_.members;
  if (!source_.tracked || !holders.leads_part()) return;
  tracked_ = source_.tracked->Join();
  for (StoredTensor& stored : BuffersIn(tracked_)) {
    if (holders.catalog().prefixed) stored.name.insert(0, PrefixOfStage(holders.cell().stage()));
    v1::FeedLayout::Tensor& tensor = *layout_.add_tensors() = TensorLike(stored);
    tensor.set_unit(1);
    tensor.add_extents(stored.bytes);
    tensor.set_buffer(true);
    for (int64_t at = 0; at < stored.bytes; at += kMaxRangeElements) {
      const int64_t count = std::min(kMaxRangeElements, stored.bytes - at);
      AddRun(layout_.tensors_size() - 1, at, BytesIn(tracked_).subspan(stored.offset + at, count));
    }
  }
}

void Publication::AddRun(int tensor, int64_t offset, std::span<std::byte> values) {
  v1::FeedLayout::Run& run = *layout_.add_runs();
  run.set_tensor(tensor);
  run.set_offset(offset);
  run.set_count(std::ssize(values) / layout_.tensors(tensor).unit());
  values_.push_back(values);
  first_words_.push_back(first_words_.back() + BitmapWords(run.count()));
}

absl::Status Publication::Complete() {
  SK_RETURN_IF_ERROR(CopyWeights());
  AddBuffers();
  source_.tracked.reset();
  layout_digest_ = Digest().AddText(layout_.SerializeAsString()).value();
  return absl::OkStatus();
}

Publication::Bitmap Publication::ChangesSince(const Publication& earlier) const {
  Bitmap changed(first_words_.back());
  for (int run = 0; run < layout_.runs_size(); ++run) {
    MarkChanges(earlier.values_[run], values_[run], UnitOf(run),
                std::span(changed).first(first_words_[run + 1]).subspan(first_words_[run]));
  }
  return changed;
}

v1::Patch Publication::PatchFor(int run, const Bitmap* changed) const {
  if (changed == nullptr) return WholePatch(values_[run]);
  if (changed->empty()) return {};
  return PatchOf(values_[run], UnitOf(run),
                 std::span(*changed).first(first_words_[run + 1]).subspan(first_words_[run]));
}

}  // namespace shardkeep
