#include "server/service.h"

#include "common/rpc.h"
#include "common/status.h"
#include "server/coordinator.h"
#include "shardkeep/v1/coordinator.grpc.pb.h"

namespace shardkeep {
namespace {

using grpc::ServerContext;

// Ends a little before the caller's deadline, so that the caller hears whom it was waiting for.
Coordinator::Wait WaitOf(ServerContext* context) {
  const absl::Duration left = absl::FromChrono(context->deadline()) - absl::Now();
  return {Deadline(std::min(left * 0.8, absl::Minutes(1))),
          [context] { return context->IsCancelled(); }};
}

template <typename Response>
grpc::Status Reply(absl::StatusOr<Response> result, Response* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

class Service final : public v1::Coordinator::Service, public CoordinatorServer {
 public:
  explicit Service(std::unique_ptr<Coordinator> coordinator)
      : coordinator_(std::move(coordinator)) {}

  absl::Status Listen(const Address& address) {
    SK_ASSIGN_OR_RETURN(server_, RpcServer::OnTcp(address, *this));
    return absl::OkStatus();
  }

  const Address& address() const override { return server_->address(); }

  grpc::Status JoinNode(ServerContext* context, const v1::JoinNodeRequest* request,
                        v1::JoinNodeResponse* response) override {
    const int64_t world_size = int64_t{request->nodes()} * request->members_per_node();
    return Reply(coordinator_->Handle(request->job(), *request, WaitOf(context), world_size),
                 response);
  }
  grpc::Status ReportExit(ServerContext* context, const v1::ReportExitRequest* request,
                          v1::ReportExitResponse* response) override {
    return Reply(coordinator_->Handle(request->job(), *request, WaitOf(context)), response);
  }
  grpc::Status Register(ServerContext* context, const v1::RegisterRequest* request,
                        v1::RegisterResponse* response) override {
    return Reply(coordinator_->Handle(request->caller().job(), *request, WaitOf(context),
                                      request->world_size()),
                 response);
  }
  grpc::Status Heartbeat(ServerContext* context, const v1::HeartbeatRequest* request,
                         v1::HeartbeatResponse* response) override {
    return Reply(coordinator_->Heartbeat(*request, WaitOf(context)), response);
  }
  grpc::Status Report(ServerContext* context, const v1::ReportRequest* request,
                      v1::ReportResponse* response) override {
    return FromMember(context, *request, response);
  }
  grpc::Status OfferModel(ServerContext* context, const v1::OfferModelRequest* request,
                          v1::OfferModelResponse* response) override {
    return FromMember(context, *request, response);
  }
  grpc::Status AnswerPlan(ServerContext* context, const v1::AnswerPlanRequest* request,
                          v1::AnswerPlanResponse* response) override {
    return FromMember(context, *request, response);
  }
  grpc::Status PutRendezvous(ServerContext* context, const v1::PutRendezvousRequest* request,
                             v1::PutRendezvousResponse* response) override {
    return Reply(coordinator_->PutRendezvous(*request, WaitOf(context)), response);
  }
  grpc::Status GetRendezvous(ServerContext* context, const v1::GetRendezvousRequest* request,
                             v1::GetRendezvousResponse* response) override {
    return FromMember(context, *request, response);
  }
  grpc::Status Recover(ServerContext* context, const v1::RecoverRequest* request,
                       v1::RecoverResponse* response) override {
    return FromMember(context, *request, response);
  }
  grpc::Status Drain(ServerContext* context, const v1::DrainRequest* request,
                     v1::DrainResponse* response) override {
    return Reply(coordinator_->Handle(request->job(), *request, WaitOf(context)), response);
  }
  grpc::Status GetStatus(ServerContext* /*context*/, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    return Reply(coordinator_->GetStatus(*request), response);
  }

 private:
  template <typename Request, typename Response>
  grpc::Status FromMember(ServerContext* context, const Request& request, Response* response) {
    return Reply(coordinator_->Handle(request.caller().job(), request, WaitOf(context)), response);
  }

  const std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<RpcServer> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(
    const CoordinatorOptions& options) {
  SK_RETURN_IF_ERROR(ProbePort(options.listen).status());  // Before a database is made in vain.
  SK_ASSIGN_OR_RETURN(auto coordinator, Coordinator::Open(options.state_path, options.lease));
  auto service = std::make_unique<Service>(std::move(coordinator));
  SK_RETURN_IF_ERROR(service->Listen(options.listen));
  return service;
}

}  // namespace shardkeep
