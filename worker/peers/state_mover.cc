#include "worker/peers/state_mover.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "common/device/host_bridge.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "worker/state/state_runs.h"

namespace shardkeep {
namespace {

constexpr int64_t kStretchElements = 1 << 24;

v1::Range RangeWithin(const Extent& extent, int array, int64_t tensor_offset, int64_t count) {
  v1::Range range;
  range.set_array(static_cast<v1::Range::Array>(array));
  range.set_bucket(extent.bucket);
  range.set_offset(extent.offset + tensor_offset - extent.tensor_offset);
  range.set_count(count);
  return range;
}

}  // namespace

bool StateMover::IsNew(const v1::Layout& from, const v1::Layout& to, int place,
                       ShardStore::Role role) {
  if (RanksOf(from) != RanksOf(to)) return true;
  const v1::Layout::Holder& old = from.holders(place);
  if (old.incarnation() != to.holders(place).incarnation()) return true;
  return role == ShardStore::Role::kTwin &&
         (!old.has_twin_of() || old.twin_of() != to.holders(place).twin_of());
}

StateMover::StateMover(Side from, Side to, int self, LayoutSource& source)
    : from_(from),
      to_(to),
      self_(self),
      source_(source),
      copies_(from.plan.members()),
      receivers_(to.plan.members()) {
  using enum ShardStore::Role;
  for (int member = 0; member < from.plan.members(); ++member) {
    const v1::Layout::Holder& holder = from.layout.holders(member);
    const std::optional<int> place = PlaceOf(to.layout, holder.rank());
    if (!place || holder.incarnation() != to.layout.holders(*place).incarnation()) continue;
    copies_[member].insert(copies_[member].begin(), *place);  // The owner is asked first.
    if (holder.has_twin_of()) copies_[holder.twin_of()].push_back(*place);
  }
  for (int place = 0; place < to.plan.members(); ++place) {
    // An owner whose shard was evacuated to the host refills a new one, without the others knowing.
    const bool restores =
        place == self && from.shards != nullptr && from.shards->own != to.shards->own;
    if (restores || IsNew(from.layout, to.layout, place, kOwner)) {
      receivers_[place].emplace_back(place, kOwner);
    }
    const v1::Layout::Holder& holder = to.layout.holders(place);
    if (holder.has_twin_of() && IsNew(from.layout, to.layout, place, kTwin)) {
      receivers_[holder.twin_of()].emplace_back(place, kTwin);
    }
  }
}

absl::Status StateMover::Run(Device& device, Lane* lane) {
  lane_ = lane;
  // The lane's work uses this object's memory. A peer that waits for more is aborted by the fault.
  const absl::Cleanup finish = [lane] {
    if (lane != nullptr) lane->stream->Drain();
  };
  if (lane != nullptr) {
    SK_RETURN_IF_ERROR(LearnWhichHaveMasters(device));
    const int64_t elements = std::min(to_.plan.largest_slice(), kStretchElements);
    SK_ASSIGN_OR_RETURN(staging_, device.Allocate(elements * int64_t{sizeof(float)}));
  }
  for (int tensor = 0; tensor < to_.plan.tensors(); ++tensor) {
    const absl::Status status = MoveTensor(tensor);
    if (!status.ok() && lane != nullptr) lane->communicator->Abort();
    SK_RETURN_IF_ERROR(status);
  }
  if (lane == nullptr) return absl::OkStatus();
  lane->stream->Drain();
  return lane->Poll();
}

// A frozen tensor has no master weights, and the move must not allocate any.
absl::Status StateMover::LearnWhichHaveMasters(Device& device) {
  with_masters_.resize(to_.plan.tensors());
  for (Shard* shard : from_.shards != nullptr ? from_.shards->shards() : std::vector<Shard*>()) {
    for (int bucket = 0; bucket < from_.plan.bucket_count(); ++bucket) {
      const ShardStore::Slice& slice = shard->store().slice(bucket);
      for (const Piece& piece : slice.pieces) with_masters_[piece.tensor] += slice.master ? 1 : 0;
    }
  }
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(with_masters_));
  SK_ASSIGN_OR_RETURN(const auto sums, device.Allocate(std::ssize(bytes)));
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device, *lane_->stream));
  SK_RETURN_IF_ERROR(bridge.Upload(bytes, sums->as<std::byte>()));
  lane_->communicator->AllReduce({sums->as<double>(), with_masters_.size()}, *lane_->stream);
  SK_RETURN_IF_ERROR(bridge.Download(sums->bytes(), bytes.data()));
  return lane_->Poll();
}

// All members go through all stretches in one order, so their sends and receives match.
absl::Status StateMover::MoveTensor(int tensor) {
  const std::vector<Extent> sources = from_.plan.Extents(tensor);
  const std::vector<Extent> targets = to_.plan.Extents(tensor);
  if (targets.empty()) return absl::OkStatus();
  const DType dtype = to_.plan.buckets()[targets[0].bucket].dtype;
  if (dtype == DType::kByte) return absl::OkStatus();  // Byte tensors are not part of the state.
  const int moments =
      std::min(to_.shards->own->store().tensor(tensor).past.history.moments, kMaxMoments);

  int64_t at = 0;
  for (auto old = sources.begin(), next = targets.begin(); next != targets.end();) {
    const int64_t old_end = old->tensor_offset + old->count;
    const int64_t new_end = next->tensor_offset + next->count;
    const int64_t count = std::min({old_end - at, new_end - at, kStretchElements});
    for (int array = 0; array < v1::Range::ARRAY_MOMENT_0 + moments; ++array) {
      if (array == v1::Range::ARRAY_MASTERS && !IsHalf(dtype)) continue;
      const Stretch stretch{old->member, RangeWithin(*old, array, at, count),
                            RangeWithin(*next, array, at, count)};
      for (const auto& [place, role] : receivers_[next->member]) {
        const auto& shard =
            role == ShardStore::Role::kOwner ? to_.shards->own : to_.shards->twin_shard;
        const bool lacking = array == v1::Range::ARRAY_MASTERS && SenderOf(old->member, place) &&
                             with_masters_[tensor] == 0;
        if (!lacking)
          SK_RETURN_IF_ERROR(Move(stretch, place, place == self_ ? shard.get() : nullptr));
      }
    }
    at += count;
    if (at == old_end) ++old;
    if (at == new_end) ++next;
  }
  return absl::OkStatus();
}

std::optional<int> StateMover::SenderOf(int old_member, int receiver) const {
  const std::vector<int>& places = copies_[old_member];
  if (lane_ == nullptr || places.empty()) return std::nullopt;
  return std::ranges::count(places, receiver) != 0 ? receiver : places.front();
}

absl::Status StateMover::Move(const Stretch& stretch, int place, Shard* target) {
  const std::optional<int> sender = SenderOf(stretch.old_member, place);
  if (!sender) return target != nullptr ? ReadThroughSource(stretch, *target) : absl::OkStatus();
  if (target == nullptr && *sender != self_) return absl::OkStatus();

  Stream& stream = *lane_->stream;
  const DType dtype =
      DTypeOf(stretch.new_range.array(), to_.plan.buckets()[stretch.new_range.bucket()].dtype);
  const std::span<std::byte> staged =
      staging_->bytes().first(stretch.new_range.count() * SizeOf(dtype));
  if (*sender == self_) {
    Shard* const copy = from_.shards != nullptr
                            ? from_.shards->Find(from_.plan.members(), stretch.old_member)
                            : nullptr;
    if (copy == nullptr) return absl::InternalError("a worker lacks a shard that it should hold.");
    SK_ASSIGN_OR_RETURN(const ShardStore::Place old, copy->store().Locate(stretch.old_range));
    if (old.data != nullptr) {
      stream.Copy({old.data, old.size}, staged.data());
    } else {
      stream.Accumulate({{staging_->as<float>(), stretch.old_range.count(), 0}});
    }
  }
  if (target == nullptr) {
    lane_->communicator->Exchange({{place, staged, {}}}, stream);
    return lane_->Poll();
  }
  SK_RETURN_IF_ERROR(target->store().EnsureArray(stretch.new_range));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place home, target->store().Locate(stretch.new_range));
  if (*sender != self_) lane_->communicator->Exchange({{*sender, {}, staged}}, stream);
  stream.Copy(staged, home.data);
  return lane_->Poll();
}

absl::Status StateMover::ReadThroughSource(const Stretch& stretch, Shard& target) {
  const v1::Range& whole = stretch.old_range;
  const int64_t width = SizeOf(DTypeOf(whole.array(), from_.plan.buckets()[whole.bucket()].dtype));
  for (const v1::Range& part : Cut(whole.array(), whole.bucket(), whole.offset(), whole.count())) {
    values_.resize(part.count() * width);
    SK_RETURN_IF_ERROR(source_.ReadSlice(stretch.old_member, part, values_));
    v1::Range range = stretch.new_range;
    range.set_offset(range.offset() + part.offset() - whole.offset());
    range.set_count(part.count());
    SK_RETURN_IF_ERROR(target.reader().Write(range, values_));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
