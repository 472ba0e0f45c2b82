#include "worker/services.h"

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
    response->set_rank(options.rank);
    response->set_world_size(options.world_size);
    response->set_device(std::string(NameOf(surroundings_.device.info().kind)));
    response->set_device_uuid(surroundings_.device.info().uuid);
    response->set_lease_ms(absl::ToInt64Milliseconds(surroundings_.membership.lease()));
    response->set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
    return grpc::Status::OK;
  }

  grpc::Status Attach(grpc::ServerContext* /*context*/, TrainerStream* stream) override {
    if (attached_.exchange(true)) {
      return ToGrpc(Refused("rank ", surroundings_.options.rank,
                            "'s worker already has a trainer. Give each trainer its own worker."));
    }
    const auto outlet = std::make_shared<Outlet>(stream);
    const absl::Cleanup detach = [&] {
      outlet->Close();
      attached_ = false;
    };
    TrainerSession session(surroundings_, table_,
                           [outlet](const v1::WorkerMessage& message) { outlet->Send(message); });
    v1::TrainerMessage message;
    while (!session.said_goodbye() && stream->Read(&message)) {
      const absl::Status status = session.Receive(std::exchange(message, {}));
      if (!status.ok()) return ToGrpc(status);
    }
    return grpc::Status::OK;
  }

 private:
  const Surroundings surroundings_;
  ModelTable& table_;
  std::atomic<bool> attached_ = false;
};

class PeerService final : public v1::Peer::Service {
 public:
  PeerService(std::string job, ModelTable& table) : job_(std::move(job)), table_(table) {}

  grpc::Status Vote(grpc::ServerContext* /*context*/, const v1::VoteRequest* request,
                    v1::Decision* response) override {
    return With(*request, [&](HostedModel& model) -> absl::Status {
      SK_ASSIGN_OR_RETURN(*response, model.RelayVote(request->ballot()));
      return absl::OkStatus();
    });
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

  const std::string job_;
  ModelTable& table_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(const Surroundings& surroundings,
                                                ModelTable& table) {
  return std::make_unique<WorkerService>(surroundings, table);
}

std::unique_ptr<grpc::Service> NewPeerService(std::string job, ModelTable& table) {
  return std::make_unique<PeerService>(std::move(job), table);
}

}  // namespace shardkeep
