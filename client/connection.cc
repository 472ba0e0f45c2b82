#include "client/connection.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <thread>

#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "common/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/worker.grpc.pb.h"
#include "worker/device/device.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kInterruptCheck = absl::Milliseconds(100);

absl::Status CheckInterrupt(const SessionOptions& options) {
  const bool interrupted = options.interrupted && options.interrupted();
  return interrupted ? absl::CancelledError("interrupted") : absl::OkStatus();
}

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

class GrpcConnection final : public Connection {
 public:
  GrpcConnection(const std::string& address, v1::DescribeResponse worker, SessionOptions options)
      : options_(std::move(options)),
        worker_(std::move(worker)),
        lease_(absl::Milliseconds(worker_.lease_ms())),
        stub_(v1::Worker::NewStub(NewUnixChannel(address, lease_))),
        stream_(stub_->Attach(&context_)),
        reader_([this] { Read(); }) {}

  ~GrpcConnection() override {
    context_.TryCancel();
    reader_.join();
  }

  const v1::DescribeResponse& worker() const override { return worker_; }
  Place place() const override {
    const absl::MutexLock lock(&mutex_);
    return place_;
  }
  void SetPlace(const Place& place) override {
    const absl::MutexLock lock(&mutex_);
    place_ = place;
  }
  std::string obstacle() const override {
    return models_ > 1 ? "its trainer has wrapped more than one model" : options_.obstacle;
  }
  Device& device() const override { return *options_.device; }
  Handoff* handoff() const override { return options_.handoff.get(); }

  std::shared_ptr<Inbox> Listen(uint64_t handle) override {
    auto inbox = std::make_shared<Inbox>();
    const absl::MutexLock lock(&mutex_);
    std::erase_if(inboxes_, [](const auto& entry) { return entry.second.expired(); });
    inboxes_[handle] = inbox;
    inbox->Close(ended_);
    return inbox;
  }

  uint64_t NewHandle() override { return ++last_handle_; }
  void CountModel() override { ++models_; }

  void Send(uint64_t handle, v1::TrainerMessage message) override {
    if (forked()) return;
    message.set_handle(handle);
    {
      const absl::MutexLock lock(&mutex_);
      message.mutable_waits()->Swap(&waits_);
    }
    const absl::MutexLock lock(&write_mutex_);
    if (writable_) stream_->Write(message);
  }

  absl::StatusOr<v1::WorkerMessage> Receive(Inbox& inbox, const Deadline& deadline) override {
    if (forked()) {
      return Refused("a forked process cannot wait for its parent's worker. Train in the parent.");
    }
    while (true) {
      const int64_t start_ns = NowNs();
      auto message = inbox.Pop(std::min(deadline.left(), kInterruptCheck));
      NoteWait(start_ns, NowNs());
      if (!absl::IsDeadlineExceeded(message.status())) return message;
      if (deadline.passed()) {
        return TimedOut("rank ", worker_.rank(), "'s worker has not answered for ",
                        absl::FormatDuration(deadline.length()), ". Look at its log.");
      }
      SK_RETURN_IF_ERROR(CheckInterrupt(options_));
    }
  }

  void NoteWait(int64_t start_ns, int64_t end_ns) override {
    const absl::MutexLock lock(&mutex_);
    v1::Interval& wait = *waits_.Add();
    wait.set_start_ns(start_ns);
    wait.set_end_ns(end_ns);
  }

  void Close(bool failed) override {
    if (forked() || closing_.exchange(true)) return;
    v1::TrainerMessage message;
    message.mutable_goodbye()->set_failed(failed);
    Send(0, std::move(message));
    if (!finished_.WaitForNotificationWithTimeout(lease_)) context_.TryCancel();
    if (options_.on_closed) options_.on_closed();
  }

 private:
  bool forked() const { return getpid() != pid_; }

  void Read() {
    for (v1::WorkerMessage message; stream_->Read(&message);) {
      const absl::MutexLock lock(&mutex_);
      const auto found = inboxes_.find(message.handle());
      const auto inbox = found == inboxes_.end() ? nullptr : found->second.lock();
      if (inbox) inbox->Push(std::exchange(message, {}));
    }
    {
      const absl::MutexLock lock(&write_mutex_);
      writable_ = false;
    }
    const absl::Status reason = Explain(FromGrpc(stream_->Finish()));
    const absl::MutexLock lock(&mutex_);
    ended_ = reason;
    for (const auto& [handle, weak] : inboxes_) {
      if (const auto inbox = weak.lock()) inbox->Close(reason);
    }
    finished_.Notify();
  }

  absl::Status Explain(const absl::Status& status) const {
    if (closing_) return Refused("the session with the worker has been closed.");
    if (absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
        absl::IsResourceExhausted(status)) {
      return status;
    }
    return Aborted("rank ", worker_.rank(),
                   "'s worker is dead or frozen, or has given this trainer ", "up as frozen (",
                   status.message(), "). Look at its log.");
  }

  const SessionOptions options_;
  const v1::DescribeResponse worker_;
  const absl::Duration lease_;
  const pid_t pid_ = getpid();
  std::atomic<uint64_t> last_handle_ = 0;
  std::atomic<int> models_ = 0;
  std::atomic<bool> closing_ = false;
  absl::Notification finished_;

  mutable absl::Mutex mutex_;
  Place place_ ABSL_GUARDED_BY(mutex_){worker_.rank(), worker_.world_size()};
  std::map<uint64_t, std::weak_ptr<Inbox>> inboxes_ ABSL_GUARDED_BY(mutex_);
  google::protobuf::RepeatedPtrField<v1::Interval> waits_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  absl::Mutex write_mutex_;
  bool writable_ ABSL_GUARDED_BY(write_mutex_) = true;

  const std::unique_ptr<v1::Worker::Stub> stub_;
  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<v1::TrainerMessage, v1::WorkerMessage>> stream_;
  std::thread reader_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(SessionOptions options) {
  SK_ASSIGN_OR_RETURN(const std::string address, WorkerAddress(options));
  SK_ASSIGN_OR_RETURN(v1::DescribeResponse worker, Describe(address, options));
  if (!options.device) {
    SK_ASSIGN_OR_RETURN(options.device, OpenDevice(worker.device(), 0, worker.device_uuid()));
  }
  // A forked child has none of the threads that the destructor would wait for.
  const auto destroy = [parent = getpid()](const Connection* connection) {
    if (getpid() == parent) delete connection;
  };
  return std::shared_ptr<Connection>(new GrpcConnection(address, std::move(worker), options),
                                     destroy);
}

}  // namespace shardkeep
