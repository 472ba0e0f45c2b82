#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/credentials.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// How long a call to the coordinator keeps trying.
struct CallOptions {
  absl::Duration timeout;
  // Runs on the calling thread, before the call and several times a second while it waits. A
  // failure cancels the call, which then returns that status.
  std::function<absl::Status()> check = nullptr;
  // Whether to wait for a coordinator that is not there, which may be starting or restarting.
  bool await_coordinator = true;
};

// Calls the coordinator, and explains to the user when it cannot be reached. Thread-safe.
class CoordinatorClient {
 public:
  explicit CoordinatorClient(const Address& address, const Credentials& credentials = {});
  ~CoordinatorClient();

  template <typename Response>
  using Result = absl::StatusOr<Response>;

  Result<v1::JoinNodeResponse> Call(const v1::JoinNodeRequest&, const CallOptions&) const;
  Result<v1::ReportExitResponse> Call(const v1::ReportExitRequest&, const CallOptions&) const;
  Result<v1::RegisterResponse> Call(const v1::RegisterRequest&, const CallOptions&) const;
  Result<v1::HeartbeatResponse> Call(const v1::HeartbeatRequest&, const CallOptions&) const;
  Result<v1::ReportResponse> Call(const v1::ReportRequest&, const CallOptions&) const;
  Result<v1::OfferModelResponse> Call(const v1::OfferModelRequest&, const CallOptions&) const;
  Result<v1::AnswerPlanResponse> Call(const v1::AnswerPlanRequest&, const CallOptions&) const;
  Result<v1::PutRendezvousResponse> Call(const v1::PutRendezvousRequest&, const CallOptions&) const;
  Result<v1::GetRendezvousResponse> Call(const v1::GetRendezvousRequest&, const CallOptions&) const;
  Result<v1::RecoverResponse> Call(const v1::RecoverRequest&, const CallOptions&) const;
  Result<v1::DrainResponse> Call(const v1::DrainRequest&, const CallOptions&) const;
  Result<v1::GetStatusResponse> Call(const v1::GetStatusRequest&, const CallOptions&) const;
  Result<v1::FindModelsResponse> Call(const v1::FindModelsRequest&, const CallOptions&) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
