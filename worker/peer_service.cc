#include "common/rpc.h"
#include "shardkeep/v1/peer.grpc.pb.h"
#include "worker/metrics.h"
#include "worker/services.h"

namespace shardkeep {
namespace {

using grpc::ServerContext;

class PeerService final : public v1::Peer::Service {
 public:
  PeerService(const WorkerOptions& options, const Telemetry& telemetry, ModelTable& table,
              Pools& pools)
      : options_(options), telemetry_(telemetry), table_(table), pools_(pools) {}

  grpc::Status Vote(ServerContext* context, const v1::VoteRequest* request,
                    v1::Decision* response) override {
    return InGeneration(*context, *request, [&](Generation& generation) -> absl::Status {
      VoteTree& tree = request->within_part() ? generation.part_votes() : generation.votes();
      SK_ASSIGN_OR_RETURN(*response, tree.Relay(request->ballot()));
      return absl::OkStatus();
    });
  }

  grpc::Status Barrier(ServerContext* context, const v1::BarrierRequest* request,
                       v1::BarrierResponse* response) override {
    return InGeneration(*context, *request, [&](Generation& generation) -> absl::Status {
      BarrierTree& tree = request->confirms() ? generation.confirmations() : generation.meetings();
      SK_ASSIGN_OR_RETURN(*response, tree.Relay(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Witness(ServerContext* context, const v1::WitnessRequest* request,
                       v1::WitnessResponse* /*response*/) override {
    return InGeneration(*context, *request, [&](Generation& generation) {
      return generation.votes().Witness(request->decision());
    });
  }

  grpc::Status Mirror(ServerContext* context, const v1::MirrorRequest* request,
                      v1::MirrorResponse* /*response*/) override {
    return InGeneration(*context, *request, [&](Generation& generation) {
      return generation.replicator().Receive(*request);
    });
  }

  grpc::Status Recall(ServerContext* context, const v1::RecallRequest* request,
                      v1::RecallResponse* response) override {
    return InModel(*context, *request, [&](HostedModel& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, model.RecallForPeer(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Read(ServerContext* context, const v1::ReadRequest* request,
                    v1::ReadResponse* response) override {
    return InModel(*context, *request, [&](HostedModel& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response->mutable_values(), model.ReadForPeer(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Pool(ServerContext* context, const v1::PoolRequest* request,
                    v1::PoolResponse* response) override {
    return InJob(*context, request->job(), [&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, pools_.Take(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Inspect(ServerContext* context, const v1::InspectRequest* request,
                       v1::InspectResponse* response) override {
    return InJob(*context, request->job(), [&] {
      *response = shardkeep::Inspect(telemetry_, *request);
      return absl::OkStatus();
    });
  }

 private:
  // Every call passes through here.
  grpc::Status InJob(const ServerContext& context, const std::string& job,
                     const std::function<absl::Status()>& call) const {
    const absl::StatusOr<Scope> scope = Admit(context, options_.credentials);
    const absl::Status admitted = scope.ok() ? scope->Check(options_.job) : scope.status();
    if (!admitted.ok()) return ToGrpc(admitted);
    return ToGrpc(job == options_.job ? call()
                                      : absl::NotFoundError("this is another job's worker."));
  }

  template <typename Request>
  grpc::Status InModel(const ServerContext& context, const Request& request,
                       const std::function<absl::Status(HostedModel&)>& call) {
    return InJob(context, request.job(), [&] {
      const auto model = table_.Find(ModelId{request.model_id()});
      return model ? call(*model) : absl::NotFoundError("this worker does not hold that model.");
    });
  }

  template <typename Request>
  grpc::Status InGeneration(const ServerContext& context, const Request& request,
                            const std::function<absl::Status(Generation&)>& call) {
    return InModel(context, request, [&](HostedModel& model) {
      const std::shared_ptr<Term> term = model.term();
      Generation* const generation = term ? term->generation() : nullptr;
      return generation == nullptr ? Refused("the model is not running.") : call(*generation);
    });
  }

  const WorkerOptions& options_;
  const Telemetry& telemetry_;
  ModelTable& table_;
  Pools& pools_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewPeerService(const WorkerOptions& options,
                                              const Telemetry& telemetry, ModelTable& table,
                                              Pools& pools) {
  return std::make_unique<PeerService>(options, telemetry, table, pools);
}

}  // namespace shardkeep
