#include "common/plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kGradientBytes = sizeof(float);

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Overlap needs several buckets, buffers and caches want them small, and each costs messages and
// wake-ups. So buckets grow with the model and with the group, up to the user's cap: to make four
// of a small model, and sixteen of one whose buffers are large enough to matter.
int64_t ChooseBucketElements(const ModelSpec& spec, int members) {
  constexpr int64_t kSmallestSlice = 1 << 15;
  int64_t ample_slice = 1 << 23;
  int64_t largest_slice = ample_slice;
  if (spec.device == DeviceKind::kCpu) {
    ample_slice = 1 << 19;
    largest_slice = spec.level == Level::kPGOs ? 1 << 20 : 1 << 21;  // Stage 3 has more buffers.
  }
  int64_t total = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    total += tensor.trainable ? RoundUp(tensor.elements(), Plan::kAlignment) : 0;
  }
  const auto slice_for = [&](int64_t buckets) {
    const int64_t slices = buckets * members;
    return RoundUp(total, slices * Plan::kAlignment) / slices;
  };
  int64_t slice = std::max(std::clamp(slice_for(4), kSmallestSlice, ample_slice),
                           std::min(slice_for(16), largest_slice));
  if (spec.bucket_cap > 0) slice = std::min(slice, spec.bucket_cap / members);
  return std::max(slice / Plan::kAlignment, int64_t{1}) * Plan::kAlignment * members;
}

bool IsSharded(const ModelSpec& spec, const TensorSpec& tensor) {
  return spec.level == Level::kPGOs && !tensor.whole && tensor.dtype != DType::kByte &&
         tensor.elements() > 0;
}

// The runs of tensors that may share buckets, each in forward order.
std::vector<std::vector<int>> SortIntoRuns(const ModelSpec& spec) {
  std::map<std::tuple<DType, bool, bool, int>, std::vector<int>> by_kind;
  for (int i = 0; i < std::ssize(spec.tensors); ++i) {
    const TensorSpec& tensor = spec.tensors[i];
    by_kind[{tensor.dtype, !tensor.trainable, IsSharded(spec, tensor),
             spec.bucket_cap == 0 ? i : 0}]
        .push_back(i);
  }
  std::vector<std::vector<int>> runs;
  runs.reserve(by_kind.size());
  for (auto& [kind, run] : by_kind) runs.push_back(std::move(run));
  return runs;
}

}  // namespace

const Piece& Bucket::PieceOf(int tensor) const {
  return *std::ranges::lower_bound(pieces, tensor, {}, &Piece::tensor);
}

std::vector<Piece> Bucket::Slice(int member) const {
  const int64_t start = member * slice_elements;
  std::vector<Piece> slice;
  for (const Piece& piece : pieces) {
    const int64_t begin = std::max(piece.offset, start);
    const int64_t end = std::min(piece.offset + piece.count, start + slice_elements);
    if (begin >= end) continue;
    slice.push_back(
        {piece.tensor, piece.tensor_offset + begin - piece.offset, begin - start, end - begin});
  }
  return slice;
}

absl::StatusOr<Plan> Plan::Make(const ModelSpec& spec, int members) {
  SK_RETURN_IF_ERROR(Validate(spec));
  SK_RETURN_IF_ERROR(CheckRange("the size of a group", members, 1, kMaxMembers));
  Plan plan(members, spec);
  plan.placements_.resize(spec.tensors.size());
  const int64_t bucket_elements = ChooseBucketElements(spec, members);
  for (const std::vector<int>& run : SortIntoRuns(spec)) {
    SK_RETURN_IF_ERROR(plan.Pack(spec, run, bucket_elements));
  }

  plan.slots_offset_ = RoundUp(plan.slots_offset_, kPageBytes);
  plan.SizeSlots();
  int64_t end =
      RoundUp(plan.agenda_offset() + plan.agenda_entries() * int64_t{sizeof(double)}, kPageBytes);
  if (spec.device != DeviceKind::kCpu) {
    plan.has_resident_buffers_ =
        spec.level == Level::kOs && std::ranges::all_of(plan.buckets_, [](const Bucket& bucket) {
          return bucket.trainable || bucket.dtype == DType::kByte;
        });
  }
  for (Bucket& bucket : plan.buckets_) {
    if (!plan.has_resident_buffers_) break;
    bucket.resident_offset = end;
    if (bucket.dtype != DType::kByte) end += bucket.elements * kGradientBytes;
  }
  plan.arena_bytes_ = RoundUp(end, kPageBytes);
  return plan;
}

void Plan::SizeSlots() {
  for (const Bucket& bucket : buckets_) {
    slot_bytes_ = std::max(slot_bytes_, RoundUp(bucket.elements * kGradientBytes, kPageBytes));
    if (!bucket.sharded) continue;
    fetch_slot_bytes_ = std::max(fetch_slot_bytes_, RoundUp(bucket.weight_bytes(), kPageBytes));
  }
  // A GPU should have its next tensor whole by the time that it is done with the present one. A
  // CPU gains more from slots that stay in its cache.
  constexpr int kFewest = 4;
  const int most = device_ == DeviceKind::kCpu ? kFewest : 16;
  for (const Placement& placement : placements_) {
    if (!placement.sharded) continue;
    const int wanted = placement.end_bucket - placement.first_bucket + 2;
    fetch_slots_ = std::max(fetch_slots_, std::clamp(wanted, kFewest, most));
  }
}

absl::Status Plan::Pack(const ModelSpec& spec, const std::vector<int>& run,
                        int64_t bucket_elements) {
  const Manifest& manifest = spec.tensors;
  const TensorSpec& first = manifest[run.front()];
  const bool sharded = IsSharded(spec, first);
  const int64_t sharers = sharded ? members_ : 1;
  const int64_t run_offset = RoundUp(slots_offset_, kAlignment * kGradientBytes);
  const int first_bucket = bucket_count();
  int64_t run_elements = 0;
  for (const int tensor : run) run_elements += RoundUp(manifest[tensor].elements(), kAlignment);
  run_elements = RoundUp(run_elements, kAlignment * members_);
  if (first_bucket + run_elements / bucket_elements >= kMaxBuckets) {
    return Invalid("the model needs more than ", kMaxBuckets, " buckets. Raise the bucket size.");
  }

  for (int64_t start = 0; start < run_elements; start += bucket_elements) {
    const int64_t elements = std::min(bucket_elements, run_elements - start);
    buckets_.push_back({.dtype = first.dtype,
                        .trainable = first.trainable,
                        .sharded = sharded,
                        .elements = elements,
                        .slice_elements = elements / members_,
                        .weights_offset = run_offset + start / sharers * SizeOf(first.dtype),
                        .resident_offset = 0,
                        .pieces = {}});
  }
  int64_t position = 0;
  for (const int tensor : run) {
    const int64_t elements = manifest[tensor].elements();
    int bucket = first_bucket + static_cast<int>(position / bucket_elements);
    placements_[tensor] = {run_offset + position * SizeOf(first.dtype), bucket, bucket, sharded};
    for (int64_t done = 0; done < elements; ++bucket) {
      const int64_t offset = (position + done) % bucket_elements;
      const int64_t count = std::min(elements - done, bucket_elements - offset);
      buckets_[bucket].pieces.push_back({tensor, done, offset, count});
      done += count;
    }
    placements_[tensor].end_bucket = bucket;
    position += RoundUp(elements, kAlignment);
  }
  slots_offset_ = run_offset + run_elements / sharers * SizeOf(first.dtype);
  return absl::OkStatus();
}

std::vector<Extent> Plan::Extents(int tensor) const {
  std::vector<Extent> extents;
  const Placement& placement = placements_[tensor];
  for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
    const Piece& piece = buckets_[bucket].PieceOf(tensor);
    const int64_t slice = buckets_[bucket].slice_elements;
    for (int64_t done = 0; done < piece.count; done += extents.back().count) {
      const int64_t at = piece.offset + done;
      const int64_t count = std::min(piece.count - done, slice - at % slice);
      extents.push_back({{tensor, piece.tensor_offset + done, at % slice, count},
                         bucket,
                         static_cast<int>(at / slice)});
    }
  }
  return extents;
}

std::vector<int> Plan::BackwardOrder() const {
  std::vector<int> order(buckets_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  // Backward completes a bucket when it reaches the bucket's first tensor, whatever its dtype.
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return buckets_[a].pieces.front().tensor > buckets_[b].pieces.front().tensor;
  });
  return order;
}

uint64_t Plan::digest() const {
  Digest digest;
  digest.Add(members_).Add(static_cast<int>(level_)).Add(slot_bytes_).Add(arena_bytes_);
  for (const Bucket& bucket : buckets_) {
    digest.Add(static_cast<int>(bucket.dtype)).Add(bucket.elements);
    digest.Add(bucket.weights_offset).Add(bucket.resident_offset);
    for (const Piece& piece : bucket.pieces) {
      digest.Add(piece.tensor).Add(piece.offset).Add(piece.count);
    }
  }
  return digest.value();
}

}  // namespace shardkeep
