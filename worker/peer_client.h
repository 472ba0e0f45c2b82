#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/ids.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

// The workers of a model, as one of them knows them.
struct PeerGroup {
  // A request about the model.
  template <typename Request>
  Request New() const {
    Request request;
    request.set_job(job);
    request.set_model_id(ToWire(model));
    return request;
  }
  // Words a failed call to `member`, which did not do `what`.
  absl::Status Blame(int member, absl::string_view what, const absl::Status& status) const;

  std::string job;
  ModelId model;
  GenerationId generation;
  // All three by member. One that is lost has no address, and one without a twin has -1.
  std::vector<int> ranks;
  std::vector<std::string> addresses;
  std::vector<int> twins;
  int self;  // -1 for a worker that is not among them.
  absl::Duration timeout;
};

// Calls other workers. Thread-safe.
class PeerClient {
 public:
  PeerClient();
  ~PeerClient();

  template <typename Response>
  using Result = absl::StatusOr<Response>;
  using Peer = const std::string&;  // Its address.

  Result<v1::Decision> Call(Peer, const v1::VoteRequest&, absl::Duration timeout);
  Result<v1::ReadResponse> Call(Peer, const v1::ReadRequest&, absl::Duration timeout);
  Result<v1::WitnessResponse> Call(Peer, const v1::WitnessRequest&, absl::Duration timeout);
  Result<v1::MirrorResponse> Call(Peer, const v1::MirrorRequest&, absl::Duration timeout);
  Result<v1::RecallResponse> Call(Peer, const v1::RecallRequest&, absl::Duration timeout);
  Result<v1::PoolResponse> Call(Peer, const v1::PoolRequest&, absl::Duration timeout);

  // Cancels all calls, present and future.
  void Abort();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
