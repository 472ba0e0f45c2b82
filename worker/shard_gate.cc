#include "worker/shard_gate.h"

#include <algorithm>

#include "common/limits.h"

namespace shardkeep {

absl::StatusOr<std::unique_ptr<ShardGate>> ShardGate::Create(ShardStore& store, Device& device) {
  std::unique_ptr<ShardGate> gate(new ShardGate(store, device));
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(device, *gate->stream_));
  gate->bridge_.emplace(std::move(bridge));
  return gate;
}

void ShardGate::Close(uint64_t version) {
  const absl::MutexLock lock(&mutex_);
  closed_ = version;
}

void ShardGate::Open(uint64_t version) {
  const absl::MutexLock lock(&mutex_);
  version_ = std::max(version_, version);
}

void ShardGate::Seal() {
  const absl::MutexLock lock(&mutex_);
  sealed_ = true;
}

absl::Status ShardGate::Await(uint64_t version, absl::Duration patience) {
  const auto known = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return sealed_ || version_ > version || (version_ == version && closed_ != version);
  };
  if (!mutex_.AwaitWithTimeout(absl::Condition(&known), patience)) {
    return TimedOut("it has not finished the last step");
  }
  return version_ == version ? absl::OkStatus() : Aborted("a fault has left it at another step");
}

absl::StatusOr<std::string> ShardGate::Read(uint64_t version, const v1::Range& range,
                                            absl::Duration patience) {
  SK_RETURN_IF_ERROR(CheckRange("the length of a range", range.count(), 0, kMaxRangeElements));
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(Await(version, patience));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  std::string values(place.size, '\0');
  auto* const host = reinterpret_cast<std::byte*>(values.data());
  if (place.data == nullptr || values.empty()) return values;
  if (place.offloaded) {
    std::copy_n(place.data, place.size, host);
  } else {
    SK_RETURN_IF_ERROR(bridge_->Download({place.data, place.size}, host));
  }
  return values;
}

absl::StatusOr<v1::Values> ShardGate::Histories(uint64_t version, absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(Await(version, patience));
  v1::Values values;
  for (int index = 0; index < store_.plan().tensors(); ++index) {
    const ShardStore::Tensor& tensor = store_.tensor(index);
    v1::History& history = *values.add_histories();
    history.set_optimizer(tensor.optimizer);
    history.set_updates(tensor.history.updates);
    history.set_moments(tensor.history.moments);
  }
  return values;
}

absl::Status ShardGate::Write(const v1::Range& range, const std::string& values) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(store_.EnsureArray(range));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.size != values.size()) return Invalid("a range and its values differ in length.");
  const auto bytes = std::as_bytes(std::span(values));
  if (!place.offloaded) return bridge_->Upload(bytes, place.data);
  std::ranges::copy(bytes, place.data);
  return absl::OkStatus();
}

absl::Status ShardGate::CopyIn(const v1::Range& range, const std::byte* source) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(store_.EnsureArray(range));
  SK_ASSIGN_OR_RETURN(const ShardStore::Place place, store_.Locate(range));
  if (place.offloaded) return bridge_->Download({source, place.size}, place.data);
  stream_->Copy({source, place.size}, place.data);
  stream_->Drain();
  return absl::OkStatus();
}

}  // namespace shardkeep
