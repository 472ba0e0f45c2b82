// Where every element of a model lies in the arena, and which member owns it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/sharding/manifest.h"

namespace shardkeep {

// The part of one tensor that lies in one bucket, or in one slice of it. In elements.
struct Piece {
  int tensor;
  int64_t tensor_offset;
  int64_t offset;  // From the start of the bucket or slice.
  int64_t count;
};

// The unit of communication: a flat run of elements of one dtype, cut into one equal slice for
// each member. Member m owns slice m.
struct Bucket {
  DType dtype;
  DType gradient_dtype;  // In a slot. A GPU leaves half-precision gradients as they are.
  bool trainable;
  bool in_trainers;
  bool sharded;      // A member keeps only the weights of its own slice.
  int64_t elements;  // Padding included.
  int64_t slice_elements;
  int64_t weights_offset;   // In bytes: in the arena, or if it is sharded in the owner's shards.
  int64_t resident_offset;  // Of its own float32 gradient buffer in the arena, in bytes.
  std::vector<Piece> pieces;

  // Whether trainers read it through their fetch slots.
  bool fetched() const { return sharded && dtype != DType::kState; }
  int64_t weight_bytes() const { return elements * SizeOf(dtype); }
  int64_t slice_bytes() const { return slice_elements * SizeOf(dtype); }
  // The size of a slice of results from the trainers, which are float32 unless they are state.
  int64_t staged_bytes() const { return slice_elements * (IsFloat(dtype) ? 4 : 1); }
  // The piece of a tensor that has one here.
  const Piece& PieceOf(int tensor) const;
  // The pieces of `member`'s slice.
  std::vector<Piece> Slice(int member) const;
};

// Where a tensor lies. One that is not sharded is contiguous in the arena, also when it spans
// several buckets.
struct Placement {
  int64_t offset;  // In the arena, in bytes, unless it is sharded.
  int first_bucket;
  int end_bucket;
  bool sharded;
};

// The part of a tensor that one member owns in one bucket. Its offset is into the slice.
struct Extent : Piece {
  int bucket;
  int member;
};

// A pure function of a spec and the size of its shard group: coordinator, workers and trainers
// each derive it, and compare digests.
//
// The arena holds, in this order: whole weights; a ring of gradient slots; a bucket of zeros; a
// bucket of gradients rounded to half precision; slots for fetched weights; the workers' sync
// header; a resident gradient buffer for every bucket; on a CPU, the owner's buffer for a Route.
// Pages that are never touched cost nothing, so level os pays for no slots, and os_g for resident
// buffers only under no_sync. A GPU has no such pages, so there a plan has resident buffers only if
// it is sure to use them all.
//
// A member's slices of sharded weights are apart from the arena, whose size thus hardly depends on
// the number of members.
class Plan {
 public:
  // Tensors and slices start at multiples of this many elements.
  static constexpr int64_t kAlignment = 32;
  // One slot being reduced, one being filled, and two for gradients that come out of order.
  static constexpr int kSlots = 4;

  static absl::StatusOr<Plan> Make(const ModelSpec& spec, int members);

  int members() const { return members_; }
  // How many members' gradients are averaged: those of all shard groups.
  int trainers() const { return members_ * shard_groups_; }
  int shard_groups() const { return shard_groups_; }
  Level level() const { return level_; }
  DeviceKind device() const { return device_; }
  DType reduce_dtype() const { return reduce_dtype_; }
  // The type in which a bucket's gradients travel, unless they are sums of several passes.
  DType travel_dtype(const Bucket& bucket) const {
    return reduce_dtype_ == DType::kFloat32 ? bucket.gradient_dtype : reduce_dtype_;
  }
  bool offloaded() const { return offloaded_; }
  // Without them every backward pass is reduced, whatever the level, and also under no_sync.
  bool has_resident_buffers() const { return has_resident_buffers_; }
  int tensors() const { return static_cast<int>(placements_.size()); }
  const Placement& placement(int tensor) const { return placements_[tensor]; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  int bucket_count() const { return static_cast<int>(buckets_.size()); }

  // Who owns which part of the tensor, in the order of its elements.
  std::vector<Extent> Extents(int tensor) const;
  // The order in which buckets are reduced until a better one is learnt.
  std::vector<int> BackwardOrder() const;

  // The size of the largest slice, in float32 values.
  int64_t largest_slice() const { return largest_slice_; }
  // Whether some gradients travel in half precision.
  bool sends_halves() const { return sends_halves_; }
  // The size of a member's slices of all sharded buckets.
  int64_t shards_bytes() const { return shards_bytes_; }

  // Offsets and sizes in the arena, in bytes.
  int64_t weights_bytes() const { return slots_offset_; }
  int64_t slot_bytes() const { return slot_bytes_; }
  int64_t slot_offset(int slot) const { return slots_offset_ + slot * slot_bytes_; }
  int64_t zeros_offset() const { return slot_offset(kSlots); }
  int64_t halves_offset() const { return zeros_offset() + zeros_bytes_; }
  // How many fetch slots the trainer has: zero if no bucket is sharded. On a CPU one more follows
  // them, which the worker gathers into when only other trainers want the bucket.
  int fetch_slots() const { return fetch_slots_; }
  int64_t fetch_slot_bytes() const { return fetch_slot_bytes_; }
  int64_t fetch_bytes() const {
    return (fetch_slots_ + (device_ == DeviceKind::kCpu ? 1 : 0)) * fetch_slot_bytes_;
  }
  int64_t fetch_offset(int slot) const {
    return halves_offset() + halves_bytes_ + slot * fetch_slot_bytes_;
  }
  int64_t sync_offset() const { return fetch_offset(0) + fetch_bytes(); }
  // A Route passes through two buffers of this size. On a GPU they are two gradient slots each. On
  // a CPU the owner's is apart, since its trainer may fill slots while it answers another's Query.
  int64_t route_bytes() const { return 2 * slot_bytes_; }
  int64_t trainer_route_offset() const { return slot_offset(0); }
  int64_t owner_route_offset() const {
    return device_ == DeviceKind::kCpu ? arena_bytes_ - route_bytes() : slot_offset(2);
  }
  int64_t arena_bytes() const { return arena_bytes_; }
  // The bytes allocated for the arena. On a GPU that leaves room for the plan of another number of
  // members.
  int64_t arena_capacity() const {
    return arena_bytes_ + (device_ == DeviceKind::kCpu ? 0 : arena_bytes_ / 128 + (1 << 16));
  }

  static constexpr int kSyncCounts = 30;
  // How many doubles the workers all-reduce in a sync round; see worker/protocol/sync_header.h.
  int64_t sync_entries() const {
    return kSyncCounts + 2 * int64_t{tensors()} + 3 * int64_t{bucket_count()};
  }

  // The numbers of the fences on a GPU. The trainer records the first three: it has finished with
  // the weights, has filled a gradient buffer, or has emptied a fetch slot.
  static constexpr int kStepFence = 0;
  static int GradientFence(int bucket, std::optional<int> slot) {
    return slot ? 1 + *slot : kFixedFences + 2 * bucket;
  }
  static int FetchFence(int slot) { return 1 + kSlots + slot; }
  // The worker records these: it has reduced the `count`th bucket, has filled a fetch slot, or has
  // a bucket's new weights.
  static int ReducedFence(uint64_t count) {
    return FetchFence(kGpuFetchSlots) + static_cast<int>(count % kSlots);
  }
  static int FetchedFence(int slot) { return FetchFence(kGpuFetchSlots) + kSlots + slot; }
  static int WeightsFence(int bucket) { return kFixedFences + 2 * bucket + 1; }
  int fence_count() const { return kFixedFences + 2 * bucket_count(); }

  uint64_t digest() const;

 private:
  // Enough for a transformer's layer and the one after it, and a spare.
  static constexpr int kGpuFetchSlots = 5;
  static constexpr int kFixedFences = 1 + 2 * kSlots + 2 * kGpuFetchSlots;

  Plan(int members, const ModelSpec& spec)
      : members_(members),
        shard_groups_(spec.shard_groups),
        level_(spec.level),
        device_(spec.device),
        reduce_dtype_(spec.reduce_dtype),
        offloaded_(spec.offload && spec.device != DeviceKind::kCpu) {}

  // Lays out tensors of one dtype one after another, and cuts the run into buckets.
  absl::Status Pack(const ModelSpec& spec, const std::vector<int>& run, int64_t bucket_elements);
  void SizeSlots();

  int members_;
  int shard_groups_;
  Level level_;
  DeviceKind device_;
  DType reduce_dtype_;
  bool offloaded_;
  bool has_resident_buffers_ = true;
  std::vector<Placement> placements_;
  std::vector<Bucket> buckets_;
  int64_t slots_offset_ = 0;
  int64_t slot_bytes_ = 0;
  int64_t zeros_bytes_ = 0;
  int64_t halves_bytes_ = 0;
  int64_t shards_bytes_ = 0;
  int64_t largest_slice_ = 0;
  bool sends_halves_ = false;
  int fetch_slots_ = 0;
  int64_t fetch_slot_bytes_ = 0;
  int64_t arena_bytes_ = 0;
};

}  // namespace shardkeep
