#include "client/internal/daemon_channel.h"

#include <cstdlib>
#include <thread>

#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/worker.grpc.pb.h"

namespace shardkeep {
namespace {

absl::StatusOr<std::string> WorkerAddress(const SessionOptions& options) {
  const char* variable = std::getenv("SHARDKEEP_WORKER");
  std::string address = options.worker.empty() && variable != nullptr ? variable : options.worker;
  if (address.empty()) {
    return Refused("there is no worker to attach to, as SHARDKEEP_WORKER is not set. Start this ",
                   "program with `shardkeep run -n 1 PROGRAM`, or call ConnectEmbedded.");
  }
  return absl::StartsWith(address, "unix:") ? address : "unix:" + address;
}

absl::StatusOr<v1::DescribeResponse> Describe(const std::string& address,
                                              const SessionOptions& options) {
  const auto stub = v1::Worker::NewStub(NewUnixChannel(address));
  const Deadline deadline(options.connect_timeout);
  do {
    SK_RETURN_IF_ERROR(CheckInterrupt(options));
    grpc::ClientContext context;
    SetTimeout(context, absl::Seconds(1));
    context.set_wait_for_ready(true);
    v1::DescribeResponse response;
    const grpc::Status status = stub->Describe(&context, {}, &response);
    if (status.ok()) return response;
    if (status.error_code() != grpc::StatusCode::DEADLINE_EXCEEDED) break;
  } while (!deadline.passed());
  return Unavailable("cannot reach a worker at ", address,
                     ". Check that shardkeep-worker is running with that --socket.");
}

class DaemonChannel final : public WorkerChannel {
 public:
  DaemonChannel(const std::string& address, v1::DescribeResponse worker)
      : worker_(std::move(worker)),
        stub_(v1::Worker::NewStub(NewUnixChannel(address, absl::Milliseconds(worker_.lease_ms())))),
        stream_(stub_->Attach(&context_)) {}
  ~DaemonChannel() override { Close(); }

  const v1::DescribeResponse& worker() const override { return worker_; }

  void Listen(Listener listener) override {
    const absl::MutexLock lock(&reader_mutex_);
    reader_ = std::thread([this, listener = std::move(listener)] { Read(listener); });
  }

  void Send(v1::TrainerMessage message) override {
    const absl::MutexLock lock(&write_mutex_);
    if (writable_) stream_->Write(message);
  }

  bool AwaitLaunches(uint64_t /*handle*/, absl::Duration /*timeout*/) override { return true; }

  void Close() override {
    context_.TryCancel();
    const absl::MutexLock lock(&reader_mutex_);
    if (reader_.joinable()) reader_.join();
  }

 private:
  void Read(const Listener& listener) {
    for (v1::WorkerMessage message; stream_->Read(&message);) {
      listener.receive(std::exchange(message, {}));
    }
    {
      const absl::MutexLock lock(&write_mutex_);
      writable_ = false;
    }
    listener.ended(FromGrpc(stream_->Finish()));
  }

  const v1::DescribeResponse worker_;
  const std::unique_ptr<v1::Worker::Stub> stub_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::TrainerMessage, v1::WorkerMessage>> stream_;
  absl::Mutex write_mutex_;
  bool writable_ ABSL_GUARDED_BY(write_mutex_) = true;
  absl::Mutex reader_mutex_;
  std::thread reader_ ABSL_GUARDED_BY(reader_mutex_);
};

}  // namespace

absl::Status CheckInterrupt(const SessionOptions& options) {
  const bool interrupted = options.interrupted && options.interrupted();
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<WorkerChannel>> ConnectToDaemon(const SessionOptions& options) {
  SK_ASSIGN_OR_RETURN(const std::string address, WorkerAddress(options));
  SK_ASSIGN_OR_RETURN(v1::DescribeResponse worker, Describe(address, options));
  return std::make_shared<DaemonChannel>(address, std::move(worker));
}

}  // namespace shardkeep
