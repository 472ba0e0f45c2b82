#include "server/service.h"

#include "common/http_server.h"
#include "common/rpc.h"
#include "common/status.h"
#include "server/coordinator.h"
#include "server/metrics.h"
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

class Service final : public v1::Coordinator::Service, public CoordinatorServer {
 public:
  Service(std::unique_ptr<Coordinator> coordinator, Credentials credentials)
      : coordinator_(std::move(coordinator)), credentials_(std::move(credentials)) {}

  absl::Status Listen(const Address& address, std::optional<int> metrics_port) {
    if (metrics_port) {
      SK_ASSIGN_OR_RETURN(metrics_, HttpServer::Start({address.host, *metrics_port}, Pages()));
    }
    SK_ASSIGN_OR_RETURN(server_, RpcServer::OnTcp(address, credentials_, *this));
    return absl::OkStatus();
  }

  const Address& address() const override { return server_->address(); }

  grpc::Status JoinNode(ServerContext* context, const v1::JoinNodeRequest* request,
                        v1::JoinNodeResponse* response) override {
    return Answer(context, request->job(), response,
                  [&](const Scope&) { return coordinator_->JoinNode(*request, WaitOf(context)); });
  }
  grpc::Status Register(ServerContext* context, const v1::RegisterRequest* request,
                        v1::RegisterResponse* response) override {
    return Apply(context, request->caller().job(), *request, response, request->world_size());
  }
  grpc::Status Heartbeat(ServerContext* context, const v1::HeartbeatRequest* request,
                         v1::HeartbeatResponse* response) override {
    return Answer(context, request->caller().job(), response,
                  [&](const Scope&) { return coordinator_->Heartbeat(*request, WaitOf(context)); });
  }
  grpc::Status PutRendezvous(ServerContext* context, const v1::PutRendezvousRequest* request,
                             v1::PutRendezvousResponse* response) override {
    return Answer(context, request->caller().job(), response, [&](const Scope&) {
      return coordinator_->PutRendezvous(*request, WaitOf(context));
    });
  }
  grpc::Status GetStatus(ServerContext* context, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    return Answer(context, request->job(), response, [&](const Scope& scope) {
      auto status = coordinator_->GetStatus(*request, scope);
      if (status.ok() && metrics_) status->set_metrics_address(metrics_->address().ToString());
      return status;
    });
  }

#define SK_DEFINE_HANDLER(Method, job_name)                                       \
  grpc::Status Method(ServerContext* context, const v1::Method##Request* request, \
                      v1::Method##Response* response) override {                  \
    return Apply(context, request->job_name, *request, response);                 \
  }

  SK_DEFINE_HANDLER(ReportExit, job())
  SK_DEFINE_HANDLER(Drain, job())
  SK_DEFINE_HANDLER(Report, caller().job())
  SK_DEFINE_HANDLER(OfferModel, caller().job())
  SK_DEFINE_HANDLER(AnswerPlan, caller().job())
  SK_DEFINE_HANDLER(GetRendezvous, caller().job())
  SK_DEFINE_HANDLER(Recover, caller().job())

 private:
  // Every call passes through here. No job has the empty name.
  template <typename Response, typename Call>
  grpc::Status Answer(ServerContext* context, const std::string& job, Response* response,
                      const Call& call) {
    const absl::StatusOr<Scope> scope = Admit(*context, credentials_);
    const absl::Status admitted = scope.ok() && !job.empty() ? scope->Check(job) : scope.status();
    if (!admitted.ok()) {
      ++refused_calls_;
      return ToGrpc(admitted);
    }
    absl::StatusOr<Response> result = call(*scope);
    if (result.ok()) *response = std::move(*result);
    return ToGrpc(result.status());
  }

  template <typename Request, typename Response>
  grpc::Status Apply(ServerContext* context, const std::string& job, const Request& request,
                     Response* response, std::optional<int64_t> world_size = std::nullopt) {
    return Answer(context, job, response, [&](const Scope&) {
      return coordinator_->Handle(job, request, WaitOf(context), world_size);
    });
  }

  HttpServer::Pages Pages() {
    using Page = HttpServer::Page;
    const auto of_status = [this](auto make) {
      return [this, make] {
        const auto status = coordinator_->GetStatus({});
        return status.ok() ? make(*status)
                           : Page{.body = status.status().ToString(), .status = 503};
      };
    };
    using Status = v1::GetStatusResponse;
    return {{"/metrics", of_status([this](const Status& status) {
               return Page{MetricsText(status, refused_calls_)};
             })},
            {"/targets", of_status([](const Status& status) {
               return Page{TargetsJson(status), "application/json"};
             })},
            {"/ready", of_status([](const Status&) { return Page{"ready\n"}; })}};
  }

  const std::unique_ptr<Coordinator> coordinator_;
  const Credentials credentials_;
  std::atomic<int64_t> refused_calls_ = 0;
  std::unique_ptr<HttpServer> metrics_;
  std::unique_ptr<RpcServer> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorServer>> CoordinatorServer::Start(
    const CoordinatorOptions& options) {
  // Before a database is made in vain.
  SK_RETURN_IF_ERROR(options.credentials.CheckMayListen(options.listen));
  SK_RETURN_IF_ERROR(ProbePort(options.listen).status());
  SK_ASSIGN_OR_RETURN(auto coordinator, Coordinator::Open(options.state_path, options.lease));
  auto service = std::make_unique<Service>(std::move(coordinator), options.credentials);
  SK_RETURN_IF_ERROR(service->Listen(options.listen, options.metrics_port));
  return service;
}

}  // namespace shardkeep
