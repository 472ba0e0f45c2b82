#include "worker/services.h"

#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "common/rpc.h"
#include "shardkeep/v1/peer.grpc.pb.h"
#include "shardkeep/v1/worker.grpc.pb.h"
#include "worker/trainer_session.h"

namespace shardkeep {
namespace {

using TrainerStream = grpc::ServerReaderWriter<v1::WorkerMessage, v1::TrainerMessage>;

// Lets many threads write to a stream, and go on trying after it has ended.
class Outlet {
 public:
  explicit Outlet(TrainerStream* stream) : stream_(stream) {}

  void Send(const v1::WorkerMessage& message) {
    const absl::MutexLock lock(&mutex_);
    if (stream_ != nullptr) stream_->Write(message);
  }
  void Close() {
    const absl::MutexLock lock(&mutex_);
    stream_ = nullptr;
  }

 private:
  absl::Mutex mutex_;
  TrainerStream* stream_ ABSL_GUARDED_BY(mutex_);
};

class WorkerService final : public v1::Worker::Service {
 public:
  WorkerService(const Surroundings& surroundings, ModelTable& table)
      : surroundings_(surroundings), table_(table) {}

  grpc::Status Describe(grpc::ServerContext* /*context*/, const v1::DescribeRequest* /*request*/,
                        v1::DescribeResponse* response) override {
    const WorkerOptions& options = surroundings_.options;
    response->set_job(options.job);
    const std::vector<int> roster = RosterFor(surroundings_);
    response->set_rank(static_cast<int>(std::ranges::find(roster, options.rank) - roster.begin()));
    response->set_world_size(static_cast<int>(roster.size()));
    response->set_device(std::string(NameOf(surroundings_.device.info().kind)));
    response->set_device_uuid(surroundings_.device.info().uuid);
    response->set_lease_ms(absl::ToInt64Milliseconds(surroundings_.membership.lease()));
    response->set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
    return grpc::Status::OK;
  }

  grpc::Status Attach(grpc::ServerContext* context, TrainerStream* stream) override {
    if (!TakeSeat(context)) {
      return ToGrpc(Refused("rank ", surroundings_.options.rank,
                            "'s worker already has a trainer. Give each trainer its own worker."));
    }
    const auto outlet = std::make_shared<Outlet>(stream);
    const absl::Cleanup detach = [&] {
      outlet->Close();
      const absl::MutexLock lock(&mutex_);
      attached_ = nullptr;
    };
    TrainerSession session(surroundings_, table_,
                           [outlet](const v1::WorkerMessage& message) { outlet->Send(message); });
    v1::TrainerMessage message;
    while (!session.said_goodbye() && stream->Read(&message)) {
      if (message.has_hello()) pid_ = message.hello().pid();
      const absl::Status status = session.Receive(std::exchange(message, {}));
      if (!status.ok()) return ToGrpc(status);
    }
    return grpc::Status::OK;
  }

 private:
  bool TakeSeat(grpc::ServerContext* context) {
    const bool kept = table_.Kept() != nullptr;
    const absl::MutexLock lock(&mutex_);
    // A dead trainer's stream stays open for as long as a child that it has forked lives.
    if (attached_ != nullptr && kept && pid_ > 0 && kill(pid_, 0) != 0 && errno == ESRCH) {
      attached_->TryCancel();
      const auto free = [this]()
                            ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return attached_ == nullptr; };
      mutex_.AwaitWithTimeout(absl::Condition(&free), surroundings_.membership.lease());
    }
    if (attached_ != nullptr) return false;
    attached_ = context;
    pid_ = 0;
    return true;
  }

  const Surroundings surroundings_;
  ModelTable& table_;
  absl::Mutex mutex_;
  grpc::ServerContext* attached_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::atomic<pid_t> pid_ = 0;
};

class PeerService final : public v1::Peer::Service {
 public:
  PeerService(std::string job, ModelTable& table, Pools& pools)
      : job_(std::move(job)), table_(table), pools_(pools) {}

  grpc::Status Vote(grpc::ServerContext* /*context*/, const v1::VoteRequest* request,
                    v1::Decision* response) override {
    return InGeneration(*request, [&](Generation& generation) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, generation.votes().Relay(request->ballot()));
      return absl::OkStatus();
    });
  }

  grpc::Status Witness(grpc::ServerContext* /*context*/, const v1::WitnessRequest* request,
                       v1::WitnessResponse* /*response*/) override {
    return InGeneration(*request, [&](Generation& generation) {
      return generation.votes().Witness(request->decision());
    });
  }

  grpc::Status Mirror(grpc::ServerContext* /*context*/, const v1::MirrorRequest* request,
                      v1::MirrorResponse* /*response*/) override {
    return InGeneration(*request, [&](Generation& generation) {
      return generation.replicator().Receive(*request);
    });
  }

  grpc::Status Recall(grpc::ServerContext* /*context*/, const v1::RecallRequest* request,
                      v1::RecallResponse* response) override {
    return With(*request, [&](HostedModel& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, model.RecallForPeer(*request));
      return absl::OkStatus();
    });
  }

  grpc::Status Pool(grpc::ServerContext* /*context*/, const v1::PoolRequest* request,
                    v1::PoolResponse* response) override {
    if (request->job() != job_)
      return {grpc::StatusCode::NOT_FOUND, "this is another job's worker."};
    absl::StatusOr<v1::PoolResponse> result = pools_.Take(*request);
    if (result.ok()) *response = *std::move(result);
    return ToGrpc(result.status());
  }

  grpc::Status Read(grpc::ServerContext* /*context*/, const v1::ReadRequest* request,
                    v1::ReadResponse* response) override {
    return With(*request, [&](HostedModel& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response->mutable_values(), model.ReadForPeer(*request));
      return absl::OkStatus();
    });
  }

 private:
  template <typename Request>
  grpc::Status With(const Request& request, const std::function<absl::Status(HostedModel&)>& call) {
    const auto model = request.job() == job_ ? table_.Find(ModelId{request.model_id()}) : nullptr;
    if (!model) return {grpc::StatusCode::NOT_FOUND, "this worker does not hold that model."};
    return ToGrpc(call(*model));
  }

  template <typename Request>
  grpc::Status InGeneration(const Request& request,
                            const std::function<absl::Status(Generation&)>& call) {
    return With(request, [&](HostedModel& model) {
      const std::shared_ptr<Term> term = model.term();
      Generation* const generation = term ? term->generation() : nullptr;
      return generation == nullptr ? Refused("the model is not running.") : call(*generation);
    });
  }

  const std::string job_;
  ModelTable& table_;
  Pools& pools_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(const Surroundings& surroundings,
                                                ModelTable& table) {
  return std::make_unique<WorkerService>(surroundings, table);
}

std::unique_ptr<grpc::Service> NewPeerService(std::string job, ModelTable& table, Pools& pools) {
  return std::make_unique<PeerService>(std::move(job), table, pools);
}

}  // namespace shardkeep
