#include "worker/peers/layout_source.h"

#include <cstring>

#include "common/base/clock.h"
#include "common/base/limits.h"

namespace shardkeep {

Shard* LayoutSource::LocalCopy(int member) const {
  return local_ == nullptr ? nullptr : local_->Find(plan_.members(), member);
}

template <typename Request>
auto LayoutSource::Ask(int member, Request request) {
  request.set_version(ToWire(version_));
  request.mutable_share()->set_members(plan_.members());
  request.mutable_share()->set_member(member);
  const bool lost = group_.addresses[member].empty() && group_.twins[member] >= 0;
  const int holder = lost ? group_.twins[member] : member;
  const Deadline deadline(group_.timeout);
  while (true) {
    auto response = peers_.Call(group_.addresses[holder], request, lease_);
    if (absl::IsDeadlineExceeded(response.status()) && !deadline.passed()) continue;
    if (!response.ok()) response = group_.Explain(holder, "hand its state over", response.status());
    return response;
  }
}

absl::Status LayoutSource::ReadSlice(int member, const v1::Range& range,
                                     std::span<std::byte> host) {
  if (Shard* shard = LocalCopy(member)) return shard->reader().Read(version_, range, lease_, host);
  auto request = group_.New<v1::ReadRequest>();
  *request.mutable_range() = range;
  SK_ASSIGN_OR_RETURN(const auto response, Ask(member, std::move(request)));
  if (response.values().size() != host.size()) {
    return absl::InternalError("a worker has answered a read with another length.");
  }
  std::memcpy(host.data(), response.values().data(), host.size());
  return absl::OkStatus();
}

absl::Status LayoutSource::ReadMetadata(int member, ShardStore& store) {
  ShardStore::Progress& progress = store.progress();
  for (int chunk = 0, count = 1; chunk < count; ++chunk) {
    auto request = group_.New<v1::ReadMetadataRequest>();
    request.set_chunk(chunk);
    Shard* const shard = LocalCopy(member);
    SK_ASSIGN_OR_RETURN(const auto response,
                        shard != nullptr ? shard->reader().ReadMetadata(version_, chunk, lease_)
                                         : Ask(member, std::move(request)));
    SK_RETURN_IF_ERROR(progress.tracked.Apply(response.chunk()));
    count = response.chunk().count();
    if (chunk > 0) continue;
    progress.steps = response.steps();
    SK_RETURN_IF_ERROR(CheckRange("the number of histories", response.histories_size(),
                                  plan_.tensors(), plan_.tensors()));
    for (int tensor = 0; tensor < plan_.tensors(); ++tensor) {
      store.tensor(tensor).past = ShardStore::Past::From(response.histories(tensor));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
