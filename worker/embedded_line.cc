#include "worker/embedded_line.h"

namespace shardkeep {

class EmbeddedLine::Outlet {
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

EmbeddedLine::EmbeddedLine(const Surroundings& surroundings, ModelTable& table)
    : worker_(DescribeToTrainer(surroundings)), outlet_(std::make_shared<Outlet>()) {
  session_.emplace(surroundings, table, std::bind_front(&Outlet::Send, outlet_));
}

void EmbeddedLine::Listen(Listener listener) { outlet_->Open(std::move(listener)); }

void EmbeddedLine::Send(v1::TrainerMessage message) {
  const absl::MutexLock lock(&mutex_);
  if (!session_) return;
  const absl::Status status = session_->Receive(std::move(message));
  if (!status.ok() || session_->said_goodbye()) End(status);
}

bool EmbeddedLine::AwaitLaunches(uint64_t handle, absl::Duration patience) {
  std::shared_ptr<const Term::Requests> requests;
  {
    const absl::MutexLock lock(&mutex_);
    if (session_) requests = session_->RequestsOf(handle);
  }
  return !requests || requests->AwaitIdle(patience);
}

void EmbeddedLine::HangUp() {
  const absl::MutexLock lock(&mutex_);
  if (session_) End(absl::CancelledError("it has been stopped"));
}

void EmbeddedLine::End(const absl::Status& status) {
  session_.reset();
  outlet_->Close(status);
}

}  // namespace shardkeep
