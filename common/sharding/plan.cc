#include "common/sharding/plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/base/digest.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kGradientBytes = sizeof(float);

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// Overlap needs several buckets, and small ones save buffers and fit caches, but each costs
// messages and wake-ups. So buckets grow with the model and the group: a small model gets four, and
// one whose buffers are large enough to matter gets sixteen.
int64_t SliceOnCpu(const ModelSpec& spec, int members, int64_t trained) {
  constexpr int64_t kSmallestSlice = 1 << 15;
  constexpr int64_t kAmpleSlice = 1 << 19;
  constexpr int64_t kLargestBucket = 1 << 23;
  // Stage 3 has more buffers.
  const int64_t largest_slice = spec.level == Level::kPGOs ? 1 << 20 : 1 << 21;
  const auto slice_for = [&](int64_t buckets) {
    const int64_t slices = buckets * members;
    return RoundUp(trained, slices * Plan::kAlignment) / slices;
  };
  const int64_t slice = std::max(std::clamp(slice_for(4), kSmallestSlice, kAmpleSlice),
                                 std::min(slice_for(16), largest_slice));
  return spec.bucket_cap == kNoBucketCap ? std::min(slice, kLargestBucket / members) : slice;
}

// On a GPU each collective costs about 0.2 ms, and the first gather and the last reduction overlap
// nothing. A few dozen buckets keep both small, and the slots a small part of the model.
int64_t SliceOnGpu(int members, int64_t elements, DType dtype) {
  constexpr int64_t kBuckets = 48;
  constexpr int64_t kFewestElements = 1 << 22;
  constexpr int64_t kMostBytes = 1 << 28;
  return std::clamp(elements / kBuckets, kFewestElements, kMostBytes / SizeOf(dtype)) / members;
}

int64_t ChooseBucketElements(const ModelSpec& spec, int members, int64_t trained, int64_t sharded,
                             const TensorSpec& first) {
  // A frozen model is gathered at stage 3, and never reduced.
  int64_t slice = spec.device == DeviceKind::kCpu
                      ? SliceOnCpu(spec, members, trained)
                      : SliceOnGpu(members, first.trainable ? trained : sharded, first.dtype);
  if (first.dtype == DType::kState) {
    // As many bytes as fit the smallest gradient slot that the model may have.
    slice = spec.device == DeviceKind::kCpu ? kGradientBytes * slice
                                            : 2 * SliceOnGpu(members, trained, DType::kBFloat16);
  }
  if (spec.bucket_cap > 0) slice = std::min(slice, spec.bucket_cap / members);
  return std::max(slice / Plan::kAlignment, int64_t{1}) * Plan::kAlignment * members;
}

bool IsSharded(const ModelSpec& spec, const TensorSpec& tensor) {
  if (tensor.elements() == 0 || tensor.dtype == DType::kByte) return false;
  return tensor.dtype == DType::kState || (spec.level == Level::kPGOs && !tensor.whole);
}

// The runs of tensors that may share buckets, each in forward order.
std::vector<std::vector<int>> SortIntoRuns(const ModelSpec& spec) {
  std::map<std::tuple<DType, bool, bool, bool, int>, std::vector<int>> by_kind;
  for (int i = 0; i < std::ssize(spec.tensors); ++i) {
    const TensorSpec& tensor = spec.tensors[i];
    by_kind[{tensor.dtype, !tensor.trainable, IsSharded(spec, tensor), tensor.in_trainers,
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
  int64_t trained = 0;
  int64_t sharded = 0;
  for (const TensorSpec& tensor : spec.tensors) {
    trained += tensor.trainable ? RoundUp(tensor.elements(), kAlignment) : 0;
    sharded += IsSharded(spec, tensor) && tensor.dtype != DType::kState ? tensor.elements() : 0;
  }
  for (const std::vector<int>& run : SortIntoRuns(spec)) {
    SK_RETURN_IF_ERROR(plan.Pack(
        spec, run, ChooseBucketElements(spec, members, trained, sharded, spec.tensors[run[0]])));
  }
  plan.slots_offset_ = RoundUp(plan.slots_offset_, kPageBytes);
  plan.shards_bytes_ = RoundUp(plan.shards_bytes_, kPageBytes);
  if (spec.device != DeviceKind::kCpu) {
    plan.has_resident_buffers_ =
        spec.level == Level::kOs && std::ranges::all_of(plan.buckets_, [](const Bucket& bucket) {
          return bucket.trainable || !IsFloat(bucket.dtype);
        });
  }
  plan.SizeSlots();

  int64_t end =
      RoundUp(plan.sync_offset() + plan.sync_entries() * int64_t{sizeof(double)}, kPageBytes);
  for (Bucket& bucket : plan.buckets_) {
    if (!plan.has_resident_buffers_) break;
    bucket.resident_offset = end;
    if (IsFloat(bucket.dtype)) end += bucket.elements * kGradientBytes;
  }
  plan.arena_bytes_ = RoundUp(end, kPageBytes);
  if (spec.device == DeviceKind::kCpu) plan.arena_bytes_ += plan.route_bytes();
  return plan;
}

void Plan::SizeSlots() {
  const auto grow = [](int64_t& size, int64_t bytes) {
    size = std::max(size, RoundUp(bytes, kPageBytes));
  };
  const bool on_cpu = device_ == DeviceKind::kCpu;
  for (const Bucket& bucket : buckets_) {
    const bool bytes = !IsFloat(bucket.dtype);
    largest_slice_ = std::max(largest_slice_, bucket.slice_elements / (bytes ? kGradientBytes : 1));
    if (bucket.dtype == DType::kByte && !on_cpu) continue;
    grow(slot_bytes_, bucket.elements * SizeOf(bucket.gradient_dtype));
    if (bucket.fetched()) grow(fetch_slot_bytes_, bucket.weight_bytes());
    if (bytes && bucket.dtype != DType::kByte) continue;
    grow(zeros_bytes_, has_resident_buffers_ ? bucket.elements * kGradientBytes : slot_bytes_);
    if (const DType travelling = travel_dtype(bucket); travelling != DType::kFloat32) {
      sends_halves_ = true;
      if (has_resident_buffers_ || travelling != bucket.gradient_dtype) {
        grow(halves_bytes_, bucket.elements * SizeOf(travelling));
      }
    }
  }
  // A CPU gains from few slots, which stay in its cache.
  constexpr int kCpuFetchSlots = 4;
  if (fetch_slot_bytes_ > 0) fetch_slots_ = on_cpu ? kCpuFetchSlots : kGpuFetchSlots;
}

absl::Status Plan::Pack(const ModelSpec& spec, const std::vector<int>& run,
                        int64_t bucket_elements) {
  const Manifest& manifest = spec.tensors;
  const TensorSpec& first = manifest[run.front()];
  const bool sharded = IsSharded(spec, first);
  const int64_t sharers = sharded ? members_ : 1;
  int64_t& end = sharded ? shards_bytes_ : slots_offset_;
  const int64_t run_offset = RoundUp(end, kAlignment * kGradientBytes);
  const bool widens =
      (device_ == DeviceKind::kCpu && IsFloat(first.dtype)) || first.dtype == DType::kByte;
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
                        .gradient_dtype = widens ? DType::kFloat32 : first.dtype,
                        .trainable = first.trainable,
                        .in_trainers = first.in_trainers,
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
  end = run_offset + run_elements / sharers * SizeOf(first.dtype);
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
