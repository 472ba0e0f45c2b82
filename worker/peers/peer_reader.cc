#include "worker/peers/peer_reader.h"

#include "common/base/clock.h"

namespace shardkeep {

absl::StatusOr<std::string> PeerReader::Read(int member, ShardVersion version,
                                             const v1::Range& range) {
  const Deadline deadline(group_.timeout);
  absl::StatusOr<std::string> values = Ask(member, version, range);
  while (absl::IsDeadlineExceeded(values.status()) && !stop_retrying_ && !deadline.passed()) {
    values = Ask(member, version, range);
  }
  if (values.ok()) return values;
  return group_.Explain(member, absl::StrCat("give rank ", group_.own_rank(), " its shard"),
                        values.status());
}

absl::Status PeerReader::AwaitVersion(int member, ShardVersion version) {
  if (versions_[member] == version) return absl::OkStatus();
  SK_RETURN_IF_ERROR(Read(member, version, {}).status());
  versions_[member] = version;
  return absl::OkStatus();
}

absl::StatusOr<std::string> PeerReader::Ask(int member, ShardVersion version,
                                            const v1::Range& range) {
  if (member == group_.self) return own_.Read(version, range, lease_);
  auto request = group_.New<v1::ReadRequest>();
  request.set_version(ToWire(version));
  *request.mutable_range() = range;
  SK_ASSIGN_OR_RETURN(auto response, peers_.Call(group_.addresses[member], request, lease_));
  return std::move(*response.mutable_values());
}

}  // namespace shardkeep
