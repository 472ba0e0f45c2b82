#include "worker/state/versioned_reader.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/sharding/wire.h"

namespace shardkeep {

absl::StatusOr<std::unique_ptr<VersionedReader>> VersionedReader::Create(ShardStore& store,
                                                                         Device& device) {
  std::unique_ptr<VersionedReader> reader(new VersionedReader(store, device));
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device, *reader->stream_));
  reader->bridge_.emplace(std::move(bridge));
  return reader;
}

void VersionedReader::Close(ShardVersion version) {
  const absl::MutexLock lock(&mutex_);
  closed_ = version;
}

void VersionedReader::Open(ShardVersion version) {
  const absl::MutexLock lock(&mutex_);
  version_ = std::max(version_, version);
}

void VersionedReader::Seal() {
  const absl::MutexLock lock(&mutex_);
  sealed_ = true;
}

absl::Status VersionedReader::Await(ShardVersion version, absl::Duration timeout) {
  const auto known = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return sealed_ || version_ > version || (version_ == version && closed_ != version);
  };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&known), timeout)) {
    return TimedOut("it has not finished the last step");
  }
  return version_ == version ? absl::OkStatus() : Aborted("a fault has left it at another step");
}

absl::StatusOr<std::string> VersionedReader::Read(ShardVersion version, const v1::Range& range,
                                                  absl::Duration timeout) {
  SK_RETURN_IF_ERROR(CheckRange("the length of a range", range.count(), 0, kMaxRangeElements));
  const Plan& plan = store_.plan();
  SK_RETURN_IF_ERROR(CheckIndex("a bucket", range.bucket(), plan.bucket_count()));
  const DType dtype = DTypeOf(range.array(), plan.buckets()[range.bucket()].dtype);
  std::string values(range.count() * SizeOf(dtype), '\0');
  SK_RETURN_IF_ERROR(Read(version, range, timeout, std::as_writable_bytes(std::span(values))));
  return values;
}

absl::Status VersionedReader::Read(ShardVersion version, const v1::Range& range,
                                   absl::Duration timeout, std::span<std::byte> host) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(Await(version, timeout));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.size != host.size()) return Invalid("a range and its values differ in length.");
  if (place.data == nullptr) {
    std::ranges::fill(host, std::byte{0});
  } else if (place.offloaded) {
    std::copy_n(place.data, place.size, host.data());
  } else if (!host.empty()) {
    return bridge_->Download({place.data, place.size}, host.data());
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Values> VersionedReader::Histories(ShardVersion version,
                                                      absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(Await(version, timeout));
  return store_.Histories();
}

absl::StatusOr<v1::ReadMetadataResponse> VersionedReader::ReadMetadata(ShardVersion version,
                                                                       int chunk,
                                                                       absl::Duration timeout) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(Await(version, timeout));
  v1::ReadMetadataResponse response;
  if (chunk == 0) response.mutable_histories()->Swap(store_.Histories().mutable_histories());
  response.set_steps(store_.progress().steps);
  *response.mutable_chunk() = store_.progress().tracked.ChunkAt(chunk);
  return response;
}

absl::Status VersionedReader::Reserve(const v1::Range& range, std::span<const std::byte> values) {
  const absl::MutexLock lock(&mutex_);
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.size != values.size()) return Invalid("a range and its values differ in length.");
  const auto is_zero = [](std::byte value) { return value == std::byte{0}; };
  if (place.data != nullptr || std::ranges::all_of(values, is_zero)) return absl::OkStatus();
  return store_.EnsureArray(range);
}

absl::Status VersionedReader::Write(const v1::Range& range, std::span<const std::byte> values) {
  SK_RETURN_IF_ERROR(Reserve(range, values));
  const absl::MutexLock lock(&mutex_);
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.data == nullptr) return absl::OkStatus();
  if (!place.offloaded) return bridge_->Upload(values, place.data);
  std::copy(values.begin(), values.end(), place.data);
  return absl::OkStatus();
}

absl::Status VersionedReader::Evacuate() {
  const absl::MutexLock lock(&mutex_);
  return store_.Evacuate();
}

absl::Status VersionedReader::CopyIn(const v1::Range& range, const std::byte* source) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(store_.EnsureArray(range));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.offloaded) return bridge_->Download({source, place.size}, place.data);
  stream_->Copy({source, place.size}, place.data);
  stream_->Drain();
  return absl::OkStatus();
}

}  // namespace shardkeep
