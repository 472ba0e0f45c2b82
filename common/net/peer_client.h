#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/credentials.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// Calls the workers of one job, with that job's credentials. Thread-safe.
class PeerClient {
 public:
  // With a `lease`, a call fails once its peer has not answered pings for most of that time.
  explicit PeerClient(Credentials credentials, absl::Duration lease = absl::InfiniteDuration());
  ~PeerClient();

  template <typename Response>
  using Result = absl::StatusOr<Response>;
  using Peer = const std::string&;  // Its address.

  Result<v1::Decision> Call(Peer, const v1::VoteRequest&, absl::Duration timeout);
  Result<v1::BarrierResponse> Call(Peer, const v1::BarrierRequest&, absl::Duration timeout);
  Result<v1::ReadResponse> Call(Peer, const v1::ReadRequest&, absl::Duration timeout);
  Result<v1::WitnessResponse> Call(Peer, const v1::WitnessRequest&, absl::Duration timeout);
  Result<v1::ReplicateResponse> Call(Peer, const v1::ReplicateRequest&, absl::Duration timeout);
  Result<v1::ReadMetadataResponse> Call(Peer, const v1::ReadMetadataRequest&,
                                        absl::Duration timeout);
  Result<v1::AllGatherResponse> Call(Peer, const v1::AllGatherRequest&, absl::Duration timeout);
  Result<v1::StopResponse> Call(Peer, const v1::StopRequest&, absl::Duration timeout);
  Result<v1::WriteShardResponse> Call(Peer, const v1::WriteShardRequest&, absl::Duration timeout);
  Result<v1::InspectResponse> Call(Peer, const v1::InspectRequest&, absl::Duration timeout);
  Result<v1::PinResponse> Call(Peer, const v1::PinRequest&, absl::Duration timeout);
  Result<v1::PullResponse> Call(Peer, const v1::PullRequest&, absl::Duration timeout);
  Result<v1::UnpinResponse> Call(Peer, const v1::UnpinRequest&, absl::Duration timeout);

  // Cancels all calls, present and future.
  void Abort();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
