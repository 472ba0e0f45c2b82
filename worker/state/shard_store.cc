#include "worker/state/shard_store.h"

#include "common/base/limits.h"
#include "common/device/cpu_device.h"

namespace shardkeep {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

}  // namespace

v1::Values ShardStore::Histories() const {
  v1::Values values;
  for (const Tensor& tensor : tensors_) {
    v1::History& wire = *values.add_histories();
    wire.set_optimizer(tensor.past.optimizer);
    wire.set_updates(tensor.past.history.updates);
    wire.set_moments(tensor.past.history.moments);
  }
  return values;
}

bool ShardStore::Fits(const Plan& plan, const SharedArena& arena) {
  // A CPU's arena has no fences and is never reused, since peers expect exactly the plan's size.
  return arena.fences && arena.fences->size() >= plan.fence_count() &&
         std::ssize(arena.buffer->bytes()) >= plan.arena_bytes();
}

absl::StatusOr<std::unique_ptr<ShardStore>> ShardStore::Create(Plan plan, int member, Role role,
                                                               const WorkerOptions& options,
                                                               Telemetry& telemetry,
                                                               const SharedArena& arena) {
  std::unique_ptr<ShardStore> store(new ShardStore(
      std::move(plan), member, role, *options.backend.device, options.memory_limit, telemetry));
  SK_RETURN_IF_ERROR(role == Role::kTwin
                         ? store->AllocateTwin()
                         : store->AllocateArena(/*exported=*/!options.backend.handoff, arena));
  return store;
}

ShardStore::ShardStore(Plan plan, int member, Role role, Device& device, int64_t memory_limit,
                       Telemetry& telemetry)
    : plan_(std::move(plan)),
      member_(member),
      role_(role),
      device_(device),
      on_host_(role == Role::kTwin && plan_.device() != DeviceKind::kCpu),
      memory_limit_(memory_limit),
      telemetry_(telemetry),
      slices_(plan_.bucket_count()),
      tensors_(plan_.tensors()),
      resident_in_use_(plan_.bucket_count()) {
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    std::vector<OwnedPiece>& pieces = slices_[bucket].pieces;
    for (const Piece& piece : plan_.buckets()[bucket].Slice(member)) {
      pieces.push_back({piece, bucket, piece_count_++});
    }
    for (OwnedPiece& piece : pieces) tensors_[piece.tensor].pieces.push_back(&piece);
    for (const Piece& piece : plan_.buckets()[bucket].pieces)
      tensors_[piece.tensor].scales.push_back(0);
  }
}

ShardStore::~ShardStore() {
  for (int kind = 0; kind < kMemoryKinds; ++kind) telemetry_.memory[kind] -= held_[kind];
}

absl::Status ShardStore::AllocateArena(bool exported, const SharedArena& earlier) {
  const bool reuses = Fits(plan_, earlier);
  const Footprint::Bytes fixed = FixedBytes(plan_);
  const Footprint::Bytes all = FootprintOf(plan_, {}).device;
  SK_RETURN_IF_ERROR(CheckRoom(all[kWeights] + all[kGradientBuffers] + all[kGradientShard] +
                                   fixed[kMoments] - (reuses ? plan_.arena_capacity() : 0),
                               kWeights));
  if (reuses) {
    shared_ = earlier;
  } else {
    SK_ASSIGN_OR_RETURN(shared_.buffer, device_.AllocateShared(plan_.arena_capacity()));
    // A later plan that reuses this arena may need more fences.
    const int fences = plan_.fence_count() + plan_.fence_count() / 4;
    SK_ASSIGN_OR_RETURN(shared_.fences, device_.NewFences(fences, exported));
  }
  if (plan_.shards_bytes() > 0) {
    SK_ASSIGN_OR_RETURN(shards_, device_.AllocateShared(plan_.shards_bytes()));
  }
  if (plan_.device() == DeviceKind::kCpu) {
    // The weights' pages are left to the trainer, which frees its own copy as it fills them.
    device_.Commit(ArenaBytes(plan_.slot_offset(0), fixed[kGradientBuffers]));
  } else {
    resident_in_use_.assign(resident_in_use_.size(), true);
  }
  Account(kWeights, fixed[kWeights]);
  Account(kMoments, fixed[kMoments]);
  Account(kGradientBuffers, fixed[kGradientBuffers]);
  return absl::OkStatus();
}

absl::Status ShardStore::AllocateTwin() {
  SK_RETURN_IF_ERROR(AllocatePrivateWeights());
  // Pinning is slow, and the gradients are first needed in the middle of a backward pass.
  for (int bucket = 0; bucket < plan_.bucket_count() && on_host_; ++bucket) {
    if (plan_.buckets()[bucket].trainable) SK_RETURN_IF_ERROR(EnsureGradient(bucket));
  }
  return absl::OkStatus();
}

absl::Status ShardStore::Evacuate() {
  const std::unique_ptr<Stream> stream = device_.NewStream();
  // All is copied before anything is freed, so a failure loses nothing.
  std::vector<std::pair<std::unique_ptr<Buffer>*, std::unique_ptr<Buffer>>> copies;
  const auto copy = [&](std::unique_ptr<Buffer>& home, std::span<const std::byte> values) {
    SK_ASSIGN_OR_RETURN(auto pinned, device_.AllocateStaging(std::ssize(values)));
    stream->Copy(values, pinned->bytes().data());
    copies.emplace_back(&home, std::move(pinned));
    return absl::OkStatus();
  };
  absl::Status status;
  for (int bucket = 0; bucket < plan_.bucket_count() && status.ok(); ++bucket) {
    Slice& slice = slices_[bucket];
    const auto bytes = static_cast<size_t>(plan_.buckets()[bucket].slice_bytes());
    status.Update(copy(slice.weights, {SliceWeights(bucket), bytes}));
    if (plan_.offloaded()) continue;
    if (slice.master) status.Update(copy(slice.master, slice.master->bytes()));
    for (auto& moment : slice.moments) {
      if (moment) status.Update(copy(moment, moment->bytes()));
    }
  }
  stream->Drain();
  SK_RETURN_IF_ERROR(WithContext("cannot move the old shards to the host's memory", status));
  SK_RETURN_IF_ERROR(device_.Poll());
  for (auto& [home, pinned] : copies) *home = std::move(pinned);
  for (Slice& slice : slices_) {
    slice.gradient = nullptr;
    slice.staged = nullptr;
  }
  shards_ = nullptr;
  on_host_ = true;
  return absl::OkStatus();
}

std::span<std::byte> ShardStore::BucketWeights(int bucket) const {
  const Bucket& layout = plan_.buckets()[bucket];
  return ArenaBytes(layout.weights_offset, layout.weight_bytes());
}

std::byte* ShardStore::SliceWeights(int bucket) const {
  const auto& weights = slices_[bucket].weights;
  if (weights) return weights->as<std::byte>();
  const Bucket& layout = plan_.buckets()[bucket];
  return layout.sharded ? shards_->as<std::byte>() + layout.weights_offset : ArenaWeights(bucket);
}

bool ShardStore::IsExposed(int bucket) const {
  const Bucket& layout = plan_.buckets()[bucket];
  return role_ == Role::kOwner && !layout.sharded && layout.dtype != DType::kByte;
}

absl::Status ShardStore::AllocatePrivateWeights() {
  std::vector<int> lacking;
  int64_t needed = 0;
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    if (slices_[bucket].weights || (role_ == Role::kOwner && !IsExposed(bucket))) continue;
    lacking.push_back(bucket);
    needed += plan_.buckets()[bucket].slice_bytes();
  }
  SK_RETURN_IF_ERROR(CheckRoom(needed, kWeights));
  for (const int bucket : lacking) {
    const int64_t bytes = plan_.buckets()[bucket].slice_bytes();
    SK_ASSIGN_OR_RETURN(slices_[bucket].weights, Allocate(bytes, kWeights));
    Account(kMasters, bytes);
  }
  return absl::OkStatus();
}

void ShardStore::FreePrivateWeights() {
  for (Slice& slice : slices_) {
    if (const auto freed = std::move(slice.weights)) Account(kMasters, -std::ssize(freed->bytes()));
  }
}

void ShardStore::ForgetGradients() {
  for (Tensor& tensor : tensors_) {
    tensor.has_gradient = false;
    tensor.edits = Digest();
    std::ranges::fill(tensor.scales, 0);
  }
}

std::byte* ShardStore::ArenaWeights(int bucket) const {
  const Bucket& layout = plan_.buckets()[bucket];
  return arena().as<std::byte>() + layout.weights_offset + member_ * layout.slice_bytes();
}

absl::StatusOr<ShardStore::Place> ShardStore::Locate(const v1::Range& range) {
  SK_RETURN_IF_ERROR(CheckRange("the array", range.array(), 0, v1::Range::Array_MAX));
  SK_RETURN_IF_ERROR(CheckIndex("a bucket", range.bucket(), plan_.bucket_count()));
  const Bucket& bucket = plan_.buckets()[range.bucket()];
  SK_RETURN_IF_ERROR(CheckRange("an offset in a slice", range.offset(), 0, bucket.slice_elements));
  SK_RETURN_IF_ERROR(CheckRange("the length of a range", range.count(), 0,
                                bucket.slice_elements - range.offset()));
  const bool weights = range.array() == v1::Range::ARRAY_WEIGHTS;
  const int64_t width = weights ? SizeOf(bucket.dtype) : kFloatBytes;
  Place place{nullptr, static_cast<size_t>(range.count() * width),
              IsOnHost(weights ? kWeights : kMoments)};
  if (weights) {
    place.data = SliceWeights(range.bucket()) + range.offset() * width;
  } else if (const auto& buffer = ArrayOf(range)) {
    place.data = buffer->as<std::byte>() + range.offset() * width;
  }
  return place;
}

absl::Status ShardStore::EnsureArray(const v1::Range& range) {
  SK_ASSIGN_OR_RETURN(const Place place, Locate(range));
  if (place.data != nullptr) return absl::OkStatus();
  const MemoryKind kind = range.array() == v1::Range::ARRAY_MASTERS ? kMasters : kMoments;
  SK_RETURN_IF_ERROR(CheckRoom(SliceBytes(range.bucket()), kind));
  return Ensure(ArrayOf(range), range.bucket(), kind);
}

std::unique_ptr<Buffer>& ShardStore::ArrayOf(const v1::Range& range) {
  Slice& slice = slices_[range.bucket()];
  if (range.array() == v1::Range::ARRAY_MASTERS) return slice.master;
  return slice.moments[range.array() - v1::Range::ARRAY_MOMENT_0];
}

absl::StatusOr<std::vector<ShardStore::Spare>> ShardStore::AllocateSpares(
    std::span<const Place> originals) {
  int64_t bytes = 0;
  for (const Place& original : originals) bytes += static_cast<int64_t>(original.size);
  // The trainer's own memory may not have reached its peak yet.
  const bool on_host =
      IsOnHost(kMoments) || (plan_.device() != DeviceKind::kCpu && 2 * bytes > device_.FreeBytes());
  int64_t free = on_host ? CpuDevice().FreeBytes() : device_.FreeBytes();
  if (memory_limit_ > 0) free = std::min(free, memory_limit_ - telemetry_.memory_total());
  if (bytes > free) {
    return Exhausted("the loop uses new weights before its iteration ends. To undo that after a ",
                     "fault it needs ", bytes, " bytes, and lacks ", bytes - free,
                     " of them. Read weights at the start of the next iteration, or use more ",
                     "members or more memory.");
  }
  std::vector<Spare> spares;
  for (const Place& original : originals) {
    const auto size = static_cast<int64_t>(original.size);
    SK_ASSIGN_OR_RETURN(auto buffer,
                        on_host ? device_.AllocateStaging(size) : device_.Allocate(size));
    const Place place{buffer->as<std::byte>(), original.size, on_host};
    spares.push_back({std::move(buffer), place});
  }
  Account(kRestorePoint, bytes);
  return spares;
}

bool ShardStore::IsOnHost(MemoryKind kind) const {
  return on_host_ || (plan_.offloaded() && (kind == kMasters || kind == kMoments));
}

absl::StatusOr<std::unique_ptr<Buffer>> ShardStore::Allocate(int64_t bytes, MemoryKind kind) {
  if (!IsOnHost(kind)) return device_.Allocate(bytes);
  SK_ASSIGN_OR_RETURN(auto buffer, device_.AllocateStaging(bytes));
  std::ranges::fill(buffer->bytes(), std::byte{0});
  return buffer;
}

absl::Status ShardStore::EnsureGradient(int bucket) {
  return Ensure(slices_[bucket].gradient, bucket, kGradientShard);
}

absl::Status ShardStore::EnsureStaged(int bucket) {
  if (slices_[bucket].staged) return absl::OkStatus();
  const int64_t bytes = plan_.buckets()[bucket].staged_bytes();
  SK_RETURN_IF_ERROR(CheckRoom(bytes, kGradientShard));
  SK_ASSIGN_OR_RETURN(slices_[bucket].staged, Allocate(bytes, kGradientShard));
  Account(kGradientShard, bytes);
  return absl::OkStatus();
}

absl::Status ShardStore::EnsureOptimizerState(const std::vector<int>& moments) {
  struct Lack {
    std::unique_ptr<Buffer>& buffer;
    int bucket;
    MemoryKind kind;
  };
  std::vector<Lack> lacks;
  for (int bucket = 0; bucket < plan_.bucket_count(); ++bucket) {
    Slice& slice = slices_[bucket];
    if (slice.gradient && !slice.master && IsHalf(plan_.buckets()[bucket].dtype)) {
      lacks.push_back({slice.master, bucket, kMasters});
    }
    for (int m = 0; m < moments[bucket]; ++m) {
      if (!slice.moments[m]) lacks.push_back({slice.moments[m], bucket, kMoments});
    }
  }
  if (lacks.empty()) return absl::OkStatus();
  int64_t needed = 0;
  for (const Lack& lack : lacks) needed += SliceBytes(lack.bucket);
  SK_RETURN_IF_ERROR(CheckRoom(needed, kMoments));
  for (const Lack& lack : lacks) SK_RETURN_IF_ERROR(Ensure(lack.buffer, lack.bucket, lack.kind));
  return absl::OkStatus();
}

void ShardStore::NoteResidentUse(int bucket) {
  if (resident_in_use_[bucket]) return;
  resident_in_use_[bucket] = true;
  Account(kGradientBuffers, SliceBytes(bucket) * plan_.members());
}

absl::Status ShardStore::CheckRoom(int64_t bytes, MemoryKind kind) {
  int64_t free = IsOnHost(kind) ? CpuDevice().FreeBytes() : device_.MakeRoom(bytes);
  if (memory_limit_ > 0) free = std::min(free, memory_limit_ - telemetry_.memory_total());
  if (bytes <= free) return absl::OkStatus();
  const char* const purpose = kind == kWeights ? "weights and gradients" : "optimizer state";
  return Exhausted("it needs ", bytes, " bytes for ", role_ == Role::kTwin ? "a twin" : purpose,
                   ", and lacks ", bytes - free, " of them. Use more members, ",
                   role_ == Role::kTwin ? "--replicas 0" : "a higher level", ", or more memory.");
}

absl::Status ShardStore::Ensure(std::unique_ptr<Buffer>& buffer, int bucket, MemoryKind kind) {
  if (buffer) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(buffer, Allocate(SliceBytes(bucket), kind));
  Account(kind, SliceBytes(bucket));
  return absl::OkStatus();
}

int64_t ShardStore::SliceBytes(int bucket) const {
  return plan_.buckets()[bucket].slice_elements * kFloatBytes;
}

void ShardStore::Account(MemoryKind kind, int64_t bytes) {
  if (role_ == Role::kTwin && kind != kRestorePoint) kind = kTwin;
  held_[kind] += bytes;
  telemetry_.memory[kind] += bytes;
}

}  // namespace shardkeep
