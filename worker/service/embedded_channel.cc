#include "worker/service/embedded_channel.h"

namespace shardkeep {

class EmbeddedChannel::Outlet {
 public:
  void Open(Listener listener) {
    const absl::MutexLock lock(&mutex_);
    if (ending_) return listener.ended(*ending_);
    listener_ = std::move(listener);
  }

  void Send(v1::WorkerMessage message) {
    const absl::MutexLock lock(&mutex_);
    if (listener_.receive) listener_.receive(std::move(message));
  }

  void Close(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    ending_ = status;
    if (const Listener last = std::exchange(listener_, {}); last.ended) last.ended(status);
  }

 private:
  absl::Mutex mutex_;
  Listener listener_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

EmbeddedChannel::EmbeddedChannel(v1::DescribeResponse worker,
                                 const TrainerSession::Factory& new_session)
    : worker_(std::move(worker)), outlet_(std::make_shared<Outlet>()) {
  session_ = new_session(std::bind_front(&Outlet::Send, outlet_));
}

void EmbeddedChannel::Listen(Listener listener) { outlet_->Open(std::move(listener)); }

void EmbeddedChannel::Send(v1::TrainerMessage message) {
  const absl::MutexLock lock(&mutex_);
  if (!session_) return;
  const absl::Status status = session_->Receive(std::move(message));
  if (!status.ok() || session_->said_goodbye()) End(status);
}

bool EmbeddedChannel::AwaitLaunches(uint64_t handle, absl::Duration timeout) {
  std::shared_ptr<const GenerationScope::Requests> requests;
  {
    const absl::MutexLock lock(&mutex_);
    if (session_) requests = session_->RequestsOf(handle);
  }
  return !requests || requests->AwaitIdle(timeout);
}

void EmbeddedChannel::Close() {
  const absl::MutexLock lock(&mutex_);
  if (session_) End(absl::CancelledError("it has been stopped"));
}

void EmbeddedChannel::End(const absl::Status& status) {
  session_.reset();
  outlet_->Close(status);
}

}  // namespace shardkeep
