#include "client/internal/shard_access.h"

#include <cstring>

#include "common/base/limits.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

absl::Status ShardAccess::ReadWeights(int tensor, std::byte* target, Purpose purpose) {
  const Placement& placement = plan_.placement(tensor);
  for (int i = 0; i < placement.end_bucket - placement.first_bucket; ++i) {
    // Neighbouring tensors share a bucket. Going in the pass's direction fetches that only once.
    const int bucket =
        purpose == Purpose::kBackward ? placement.end_bucket - 1 - i : placement.first_bucket + i;
    SK_ASSIGN_OR_RETURN(const int slot, fetches_.Acquire(bucket, purpose));
    const Piece& piece = plan_.buckets()[bucket].PieceOf(tensor);
    const int64_t width = SizeOf(plan_.buckets()[bucket].dtype);
    arena_.Copy(arena_.bytes().subspan(plan_.fetch_offset(slot) + piece.offset * width,
                                       piece.count * width),
                target + piece.tensor_offset * width);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<const std::byte*>> ShardAccess::LendWeights(std::span<const int> tensors,
                                                                       Purpose purpose) {
  std::vector<const std::byte*> lent;
  if (tensors.empty()) return lent;
  const int index = plan_.placement(tensors.front()).first_bucket;
  for (const int tensor : tensors) {
    const Placement& placement = plan_.placement(tensor);
    if (placement.first_bucket != index || placement.end_bucket != index + 1) return lent;
  }
  const Bucket& bucket = plan_.buckets()[index];
  SK_ASSIGN_OR_RETURN(const int slot, fetches_.Acquire(index, purpose));
  for (const int tensor : tensors) {
    const int64_t offset = bucket.PieceOf(tensor).offset * SizeOf(bucket.dtype);
    lent.push_back(&arena_.bytes()[plan_.fetch_offset(slot) + offset]);
  }
  return lent;
}

absl::Status ShardAccess::WriteWeights(int tensor, const std::byte* values) {
  const int64_t width = WidthOf(tensor, v1::Range::ARRAY_WEIGHTS);
  return Fill(tensor, v1::Range::ARRAY_WEIGHTS, [&](int64_t offset, std::span<std::byte> host) {
    return arena_.Download({values + offset * width, host.size()}, host.data());
  });
}

absl::Status ShardAccess::Seed(int tensor, const std::byte* values, bool masters) {
  fetches_.Forget();
  const Placement& placement = plan_.placement(tensor);
  for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
    const Piece& piece = plan_.buckets()[bucket].PieceOf(tensor);
    const int64_t width = SizeOf(masters ? DType::kFloat32 : plan_.buckets()[bucket].dtype);
    if (member_ == 0) {
      arena_.Copy({values + piece.tensor_offset * width, static_cast<size_t>(piece.count * width)},
                  &arena_.bytes()[plan_.slot_offset(0) + piece.offset * width]);
    }
    arena_.Publish(Plan::GradientFence(bucket, 0));
    v1::TrainerMessage request;
    request.mutable_seed()->set_tensor(tensor);
    request.mutable_seed()->set_bucket(bucket);
    request.mutable_seed()->set_masters(masters);
    SK_RETURN_IF_ERROR(channel_.Ask(std::move(request)).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TensorHistory>> ShardAccess::Histories() {
  SK_ASSIGN_OR_RETURN(const v1::Values values, channel_.Read({}));
  std::vector<TensorHistory> histories;
  for (const v1::History& history : values.histories()) {
    histories.push_back({history.optimizer(), history.updates(), history.moments()});
  }
  return histories;
}

absl::Status ShardAccess::Read(int tensor, v1::Range::Array array, int64_t offset,
                               std::span<std::byte> target) {
  const int64_t width = WidthOf(tensor, array);
  for (const Run& run : RunsOf(tensor, array)) {
    const int64_t begin = std::max(run.tensor_offset, offset);
    const int64_t end =
        std::min(run.tensor_offset + run.range.count(), offset + std::ssize(target) / width);
    if (begin >= end) continue;
    v1::Read read;
    read.set_member(run.member);
    v1::Range& range = *read.mutable_range() = run.range;
    range.set_offset(range.offset() + begin - run.tensor_offset);
    range.set_count(end - begin);
    SK_ASSIGN_OR_RETURN(const v1::Values values, channel_.Read(std::move(read)));
    const std::span<std::byte> part =
        target.subspan((begin - offset) * width, (end - begin) * width);
    if (values.values().size() != part.size()) {
      return absl::InternalError("a worker has answered a read with another length.");
    }
    std::memcpy(part.data(), values.values().data(), part.size());
  }
  return absl::OkStatus();
}

absl::Status ShardAccess::Fill(int tensor, v1::Range::Array array, const Source& source) {
  for (const Run& run : RunsOf(tensor, array)) {
    if (run.member != member_) continue;
    v1::Write write;
    *write.mutable_range() = run.range;
    std::string& bytes = *write.mutable_values();
    bytes.resize(run.range.count() * WidthOf(tensor, array));
    SK_RETURN_IF_ERROR(source(run.tensor_offset, std::as_writable_bytes(std::span(bytes))));
    channel_.Change(std::move(write));
  }
  return absl::OkStatus();
}

absl::Status ShardAccess::Write(int tensor, v1::Range::Array array,
                                std::span<const std::byte> values) {
  const int64_t width = WidthOf(tensor, array);
  return Fill(tensor, array, [&](int64_t offset, std::span<std::byte> host) {
    std::ranges::copy(values.subspan(offset * width, host.size()), host.begin());
    return absl::OkStatus();
  });
}

int64_t ShardAccess::WidthOf(int tensor, v1::Range::Array array) const {
  const Placement& placement = plan_.placement(tensor);
  if (placement.first_bucket == placement.end_bucket) return 1;  // It is empty.
  return SizeOf(DTypeOf(array, plan_.buckets()[placement.first_bucket].dtype));
}

void ShardAccess::ResetState(int tensor, const TensorHistory& history, bool on_all_members) {
  v1::Write write;
  write.set_tensor(tensor);
  write.set_on_all_members(on_all_members);
  write.mutable_history()->set_optimizer(history.optimizer);
  write.mutable_history()->set_updates(history.updates);
  write.mutable_history()->set_moments(history.moments);
  channel_.Change(std::move(write));
}

std::vector<ShardAccess::Run> ShardAccess::RunsOf(int tensor, v1::Range::Array array) const {
  std::vector<Run> runs;
  for (const Extent& extent : plan_.Extents(tensor)) {
    for (int64_t done = 0; done < extent.count; done += kMaxRangeElements) {
      v1::Range range;
      range.set_array(array);
      range.set_bucket(extent.bucket);
      range.set_offset(extent.offset + done);
      range.set_count(std::min(kMaxRangeElements, extent.count - done));
      runs.push_back({extent.member, extent.tensor_offset + done, std::move(range)});
    }
  }
  return runs;
}

}  // namespace shardkeep
