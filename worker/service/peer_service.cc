#include "common/net/rpc.h"
#include "shardkeep/v1/peer.grpc.pb.h"
#include "worker/base/metrics.h"
#include "worker/service/services.h"

namespace shardkeep {
namespace {

using grpc::ServerContext;

class PeerService final : public v1::Peer::Service {
 public:
  PeerService(const WorkerOptions& options, const Telemetry& telemetry, ModelTable& table,
              SmallCollectiveServer& collectives)
      : options_(options), telemetry_(telemetry), table_(table), collectives_(collectives) {}

  grpc::Status Vote(ServerContext* context, const v1::VoteRequest* request,
                    v1::Decision* response) override {
    return InGeneration(*context, *request, [&](DataPlane& plane) -> absl::Status {
      VoteTree& tree = request->within_part() ? plane.part_votes() : plane.votes();
      SK_ASSIGN_OR_RETURN(*response, tree.Relay(request->ballot()));
      return absl::OkStatus();
    });
  }

  grpc::Status Barrier(ServerContext* context, const v1::BarrierRequest* request,
                       v1::BarrierResponse* response) override {
    return InGeneration(*context, *request, [&](DataPlane& plane) -> absl::Status {
      BarrierTree& tree = request->confirms() ? plane.confirmations() : plane.sync_barrier();
      SK_ASSIGN_OR_RETURN(*response, tree.Relay(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Witness(ServerContext* context, const v1::WitnessRequest* request,
                       v1::WitnessResponse* /*response*/) override {
    return InGeneration(*context, *request, [&](DataPlane& plane) {
      return plane.votes().Witness(request->decision());
    });
  }

  grpc::Status Replicate(ServerContext* context, const v1::ReplicateRequest* request,
                         v1::ReplicateResponse* /*response*/) override {
    return InGeneration(*context, *request,
                        [&](DataPlane& plane) { return plane.replicator().Receive(*request); });
  }

  grpc::Status ReadMetadata(ServerContext* context, const v1::ReadMetadataRequest* request,
                            v1::ReadMetadataResponse* response) override {
    return InModel(*context, *request, [&](ModelRuntime& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, model.ReadMetadataForPeer(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Read(ServerContext* context, const v1::ReadRequest* request,
                    v1::ReadResponse* response) override {
    return InModel(*context, *request, [&](ModelRuntime& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response->mutable_values(), model.ReadForPeer(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status AllGather(ServerContext* context, const v1::AllGatherRequest* request,
                         v1::AllGatherResponse* response) override {
    return InJob(*context, request->job(), [&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, collectives_.Take(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Stop(ServerContext* context, const v1::StopRequest* request,
                    v1::StopResponse* response) override {
    return InJob(*context, request->job(), [&] {
      const bool any = request->model_id() == 0;
      const auto model = any ? table_.LastKept() : table_.Find(ModelId{request->model_id()});
      if (model && model->was_kept()) {
        *response = model->Stop(*request);
      } else {
        response->set_phase(v1::StopResponse::PHASE_ENDED);
        if (const auto outcome = table_.LastOutcome(); any && outcome)
          *response->mutable_outcome() = *outcome;
      }
      return absl::OkStatus();
    });
  }

  grpc::Status WriteShard(ServerContext* context, const v1::WriteShardRequest* request,
                          v1::WriteShardResponse* response) override {
    return InModel(*context, *request, [&](ModelRuntime& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response->mutable_receipt(), model.rescue().WriteShard(*request));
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

  grpc::Status Pin(ServerContext* context, const v1::PinRequest* request,
                   v1::PinResponse* response) override {
    return InFeed(*context, *request, [&](Publisher& publisher) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, publisher.Pin(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Pull(ServerContext* context, const v1::PullRequest* request,
                    v1::PullResponse* response) override {
    return InFeed(*context, *request, [&](Publisher& publisher) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, publisher.Pull(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Unpin(ServerContext* context, const v1::UnpinRequest* request,
                     v1::UnpinResponse* /*response*/) override {
    return InFeed(*context, *request, [&](Publisher& publisher) {
      publisher.Unpin(*request);
      return absl::OkStatus();
    });
  }

 private:
  // Checks the caller's credentials and job. Every call passes through here.
  grpc::Status InJob(const ServerContext& context, const std::string& job,
                     const std::function<absl::Status()>& call,
                     Right needed = Right::kEverything) const {
    const absl::StatusOr<Scope> scope = Admit(context, options_.credentials, needed);
    const absl::Status admitted = scope.ok() ? scope->Check(options_.job) : scope.status();
    if (!admitted.ok()) return ToGrpc(admitted);
    return ToGrpc(job == options_.job ? call()
                                      : absl::NotFoundError("this is another job's worker."));
  }

  template <typename Request>
  grpc::Status InModel(const ServerContext& context, const Request& request,
                       const std::function<absl::Status(ModelRuntime&)>& call) {
    return InJob(context, request.job(), [&] {
      const auto model = table_.Find(ModelId{request.model_id()});
      return model ? call(*model) : absl::NotFoundError("this worker does not hold that model.");
    });
  }

  template <typename Request>
  grpc::Status InFeed(const ServerContext& context, const Request& request,
                      const std::function<absl::Status(Publisher&)>& call) {
    const auto in_job = [&] {
      const auto model = table_.Find(ModelId{request.subscription().model_id()});
      return model ? call(model->publisher()) : Aborted("the worker does not hold that model.");
    };
    return InJob(context, request.job(), in_job, Right::kReadWeights);
  }

  template <typename Request>
  grpc::Status InGeneration(const ServerContext& context, const Request& request,
                            const std::function<absl::Status(DataPlane&)>& call) {
    return InModel(context, request, [&](ModelRuntime& model) {
      const std::shared_ptr<GenerationScope> scope = model.scope();
      DataPlane* const plane = scope ? scope->data_plane() : nullptr;
      return plane == nullptr ? Refused("the model is not running.") : call(*plane);
    });
  }

  const WorkerOptions& options_;
  const Telemetry& telemetry_;
  ModelTable& table_;
  SmallCollectiveServer& collectives_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewPeerService(const WorkerOptions& options,
                                              const Telemetry& telemetry, ModelTable& table,
                                              SmallCollectiveServer& collectives) {
  return std::make_unique<PeerService>(options, telemetry, table, collectives);
}

}  // namespace shardkeep
