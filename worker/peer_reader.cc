#include "worker/peer_reader.h"

#include "common/clock.h"
#include "common/rpc.h"
#include "shardkeep/v1/peer.grpc.pb.h"

namespace shardkeep {

struct PeerReader::Peer {
  std::unique_ptr<v1::Peer::Stub> stub;  // Made at the first read.
  std::optional<uint64_t> version;
};

PeerReader::PeerReader(VoteTree::Options group, absl::Duration lease, ShardGate& own)
    : group_(std::move(group)), lease_(lease), own_(own), peers_(group_.ranks.size()) {}

PeerReader::~PeerReader() = default;

absl::StatusOr<std::string> PeerReader::Read(int member, uint64_t version, const v1::Range& range) {
  const Deadline deadline(group_.timeout);
  absl::StatusOr<std::string> values = Ask(member, version, range);
  while (absl::IsDeadlineExceeded(values.status()) && !hurried_ && !deadline.passed()) {
    values = Ask(member, version, range);
  }
  if (values.ok()) return values;
  return Aborted("rank ", group_.ranks[member], "'s worker did not give rank ",
                 group_.ranks[group_.self], " its shard (", values.status().message(),
                 "). Look at its host and its log.");
}

absl::Status PeerReader::AwaitVersion(int member, uint64_t version) {
  if (peers_[member].version == version) return absl::OkStatus();
  SK_RETURN_IF_ERROR(Read(member, version, {}).status());
  peers_[member].version = version;
  return absl::OkStatus();
}

void PeerReader::ForgetVersions() {
  for (Peer& peer : peers_) peer.version.reset();
}

absl::StatusOr<std::string> PeerReader::Ask(int member, uint64_t version, const v1::Range& range) {
  if (member == group_.self) return own_.Read(version, range, lease_);
  auto& stub = peers_[member].stub;
  if (!stub) stub = v1::Peer::NewStub(NewChannel(group_.addresses[member]));
  v1::ReadRequest request;
  request.set_job(group_.job);
  request.set_model_id(ToWire(group_.model));
  request.set_version(version);
  *request.mutable_range() = range;
  grpc::ClientContext context;
  SetTimeout(context, lease_);
  v1::ReadResponse response;
  SK_RETURN_IF_ERROR(FromGrpc(stub->Read(&context, request, &response)));
  return std::move(*response.mutable_values());
}

}  // namespace shardkeep
