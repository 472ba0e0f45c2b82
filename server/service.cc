#include "server/service.h"

#include <future>

#include "common/net/http_server.h"
#include "common/net/release.h"
#include "common/net/rpc.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "server/coordinator.h"
#include "server/metrics.h"
#include "shardkeep/v1/coordinator.grpc.pb.h"

namespace shardkeep {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

constexpr std::chrono::seconds kPageTimeout(8);  // Less than Prometheus waits for a scrape.

Coordinator::Caller CallerOf(Context* context, Reactor* reactor) {
  // A wait ends a little before the caller's, so that the caller hears whom it was waiting for.
  const absl::Duration left = absl::FromChrono(context->deadline()) - absl::Now();
  return {Deadline(std::min(left * 0.8, absl::Minutes(1))),
          [context] { return context->IsCancelled(); },
          [context, reactor](const absl::Status& status) {
            if (absl::IsDeadlineExceeded(status)) MarkStillWaiting(*context);
            reactor->Finish(ToGrpc(status));
          }};
}

// Describes the job that was named, or else the only one that has workers.
absl::Status ListModels(const v1::GetStatusResponse& status, bool named,
                        v1::FindModelsResponse& response) {
  std::vector<const v1::Job*> jobs;
  for (const v1::Job& job : status.jobs()) {
    if (named || std::ranges::any_of(job.members(), HasWorker)) jobs.push_back(&job);
  }
  if (jobs.empty()) return absl::NotFoundError("the coordinator runs no job.");
  if (jobs.size() > 1) return Invalid("the coordinator runs ", jobs.size(), " jobs. Name one.");
  const v1::Job& job = *jobs.front();
  response.set_job(job.name());
  *response.mutable_release() = OwnRelease();
  response.set_has_workers(std::ranges::any_of(job.members(), HasWorker));
  response.set_finished(HasFinished(job));
  for (const v1::Group& group : job.groups()) {
    for (const v1::Model& model : group.models()) {
      if (model.phase() != v1::MODEL_PHASE_RUNNING || model.reshard_channel()) continue;
      if (std::ranges::any_of(model.participants(), &v1::Participant::has_departure)) continue;
      const bool kept = model.id() == job.keeping().model_id();
      v1::FindModelsResponse::Owners& owners = *response.add_models();
      owners.set_id(model.id());
      owners.set_name(model.name());
      owners.set_joined(kept && job.keeping().policy().models() > 1);
      for (const int rank : kept ? shardkeep::RanksOf(job.keeping().layout())
                                 : std::vector(group.ranks().begin(), group.ranks().end())) {
        owners.add_addresses(job.members(rank).worker().peer_address());
      }
    }
  }
  return absl::OkStatus();
}

class Service final : public v1::Coordinator::CallbackService, public CoordinatorServer {
 public:
  Service(std::unique_ptr<Coordinator> coordinator, Credentials credentials)
      : coordinator_(std::move(coordinator)), credentials_(std::move(credentials)) {}
  // Ends the waiting calls first, since the gRPC server waits for them when it is destroyed.
  ~Service() override { coordinator_->Stop(); }

  absl::Status Listen(const Address& address, std::optional<int> metrics_port) {
    if (metrics_port) {
      SK_ASSIGN_OR_RETURN(metrics_, HttpServer::Start({address.host, *metrics_port}, Pages()));
    }
    SK_ASSIGN_OR_RETURN(server_, RpcServer::OnTcp(address, credentials_, *this));
    return absl::OkStatus();
  }

  const Address& address() const override { return server_->address(); }

  Reactor* GetStatus(Context* context, const v1::GetStatusRequest* request,
                     v1::GetStatusResponse* response) override {
    return Admitted(
        context, *request, request->job(), [&](const Scope& scope, Coordinator::Caller caller) {
          caller.finish = [this, response, finish = std::move(caller.finish)](const auto& status) {
            if (metrics_) response->set_metrics_address(metrics_->address().ToString());
            finish(status);
          };
          coordinator_->GetStatus(*request, scope, *response, std::move(caller));
        });
  }

  Reactor* FindModels(Context* context, const v1::FindModelsRequest* request,
                      v1::FindModelsResponse* response) override {
    const auto submit = [&](const Scope& scope, Coordinator::Caller caller) {
      const auto exchange =
          std::make_shared<std::pair<v1::GetStatusRequest, v1::GetStatusResponse>>();
      exchange->first.set_job(request->job());
      caller.finish = [=, finish = std::move(caller.finish)](const absl::Status& status) {
        const bool named = !exchange->first.job().empty();
        finish(status.ok() ? ListModels(exchange->second, named, *response) : status);
      };
      coordinator_->GetStatus(exchange->first, scope, exchange->second, std::move(caller));
    };
    return Admitted(context, *request, request->job(), submit, Right::kReadWeights);
  }

#define SK_DEFINE_HANDLER(Method, job_name)                                                   \
  Reactor* Method(Context* context, const v1::Method##Request* request,                       \
                  v1::Method##Response* response) override {                                  \
    return Admitted(                                                                          \
        context, *request, request->job_name, [&](const Scope&, Coordinator::Caller caller) { \
          coordinator_->Handle(request->job_name, *request, *response, std::move(caller));    \
        });                                                                                   \
  }

  SK_DEFINE_HANDLER(JoinNode, job())
  SK_DEFINE_HANDLER(ReportExit, job())
  SK_DEFINE_HANDLER(Drain, job())
  SK_DEFINE_HANDLER(Register, caller().job())
  SK_DEFINE_HANDLER(Heartbeat, caller().job())
  SK_DEFINE_HANDLER(Report, caller().job())
  SK_DEFINE_HANDLER(OfferModel, caller().job())
  SK_DEFINE_HANDLER(AnswerPlan, caller().job())
  SK_DEFINE_HANDLER(PutRendezvous, caller().job())
  SK_DEFINE_HANDLER(GetRendezvous, caller().job())
  SK_DEFINE_HANDLER(Recover, caller().job())

 private:
  // Submits a call if its credentials cover the job, and its release fits. Every call passes
  // through here. An empty `job` is no job's name, and needs only valid credentials.
  template <typename Request, typename Submit>
  Reactor* Admitted(Context* context, [[maybe_unused]] const Request& request,
                    const std::string& job, const Submit& submit,
                    Right needed = Right::kEverything) {
    Reactor* const reactor = context->DefaultReactor();
    const absl::StatusOr<Scope> scope = Admit(*context, credentials_, needed);
    absl::Status admitted = scope.ok() && !job.empty() ? scope->Check(job) : scope.status();
    if (!admitted.ok()) ++refused_calls_;
    if constexpr (requires { request.release(); }) {
      admitted.Update(CheckReleases(OwnRelease(), request.release()));
    }
    if (admitted.ok()) {
      submit(*scope, CallerOf(context, reactor));
    } else {
      reactor->Finish(ToGrpc(admitted));
    }
    return reactor;
  }

  absl::StatusOr<v1::GetStatusResponse> AwaitStatus() {
    struct Exchange {
      v1::GetStatusResponse response;
      std::promise<absl::Status> outcome;
    };
    const auto exchange = std::make_shared<Exchange>();  // The call may outlast the wait.
    std::future<absl::Status> finished = exchange->outcome.get_future();
    coordinator_->GetStatus(
        v1::GetStatusRequest::default_instance(), {}, exchange->response,
        {Deadline(absl::ZeroDuration()), [] { return false; },
         [exchange](const absl::Status& status) { exchange->outcome.set_value(status); }});
    if (finished.wait_for(kPageTimeout) != std::future_status::ready) {
      return Unavailable("the coordinator is stuck. Look at the disk that holds its --state.");
    }
    SK_RETURN_IF_ERROR(finished.get());
    return std::move(exchange->response);
  }

  HttpServer::Pages Pages() {
    using Page = HttpServer::Page;
    const auto of_status = [this](auto make) {
      return [this, make] {
        const auto status = AwaitStatus();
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
  // These checks come first, so that a failure leaves no new database behind.
  SK_RETURN_IF_ERROR(options.credentials.CheckMayListen(options.listen));
  SK_RETURN_IF_ERROR(ProbePort(options.listen).status());
  SK_ASSIGN_OR_RETURN(auto coordinator, Coordinator::Open(options.state_path, options.lease));
  auto service = std::make_unique<Service>(std::move(coordinator), options.credentials);
  SK_RETURN_IF_ERROR(service->Listen(options.listen, options.metrics_port));
  return service;
}

}  // namespace shardkeep
