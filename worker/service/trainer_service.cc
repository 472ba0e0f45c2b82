#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "common/net/rpc.h"
#include "shardkeep/v1/worker.grpc.pb.h"
#include "worker/service/services.h"

namespace shardkeep {
namespace {

using TrainerStream = grpc::ServerReaderWriter<v1::WorkerMessage, v1::TrainerMessage>;

// Lets many threads write to a stream. Writes after its end are dropped.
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
  WorkerService(const WorkerOptions& options, const Membership& membership, ModelTable& table,
                TrainerSession::Factory new_session)
      : options_(options),
        membership_(membership),
        table_(table),
        new_session_(std::move(new_session)) {}

  grpc::Status Describe(grpc::ServerContext* /*context*/, const v1::DescribeRequest* /*request*/,
                        v1::DescribeResponse* response) override {
    *response = DescribeToTrainer(options_, membership_);
    return grpc::Status::OK;
  }

  grpc::Status Attach(grpc::ServerContext* context, TrainerStream* stream) override {
    if (!AdmitTrainer(context)) {
      return ToGrpc(Refused("rank ", options_.rank,
                            "'s worker already has a trainer. Give each trainer its own worker."));
    }
    const auto outlet = std::make_shared<Outlet>(stream);
    const absl::Cleanup detach = [&] {
      outlet->Close();
      const absl::MutexLock lock(&mutex_);
      attached_ = nullptr;
    };
    const auto session =
        new_session_([outlet](const v1::WorkerMessage& message) { outlet->Send(message); });
    v1::TrainerMessage message;
    while (!session->said_goodbye() && stream->Read(&message)) {
      if (message.has_hello()) pid_ = message.hello().pid();
      const absl::Status status = session->Receive(std::exchange(message, {}));
      if (!status.ok()) return ToGrpc(status);
    }
    return grpc::Status::OK;
  }

 private:
  bool AdmitTrainer(grpc::ServerContext* context) {
    const bool kept = table_.Kept() != nullptr;
    const absl::MutexLock lock(&mutex_);
    // A dead trainer's stream stays open for as long as a child that it has forked lives.
    if (attached_ != nullptr && kept && pid_ > 0 && kill(pid_, 0) != 0 && errno == ESRCH) {
      attached_->TryCancel();
      const auto free = [this]()
                            ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return attached_ == nullptr; };
      mutex_.AwaitWithTimeout(absl::Condition(&free), membership_.lease());
    }
    if (attached_ != nullptr) return false;
    attached_ = context;
    pid_ = 0;
    return true;
  }

  const WorkerOptions& options_;
  const Membership& membership_;
  ModelTable& table_;
  const TrainerSession::Factory new_session_;
  absl::Mutex mutex_;
  grpc::ServerContext* attached_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::atomic<pid_t> pid_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> NewWorkerService(const WorkerOptions& options,
                                                const Membership& membership, ModelTable& table,
                                                TrainerSession::Factory new_session) {
  return std::make_unique<WorkerService>(options, membership, table, std::move(new_session));
}

}  // namespace shardkeep
