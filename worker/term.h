#pragma once

#include <memory>
#include <stop_token>

#include "common/local_socket.h"
#include "common/mailbox.h"
#include "worker/attendance.h"
#include "worker/generation.h"

namespace shardkeep {

// One generation's time on a worker, from connecting until it is halted: all that another thread
// needs in order to reach it, or to break it off. Thread-safe.
class Term {
 public:
  using Requests = Mailbox<v1::TrainerMessage>;

  explicit Term(const Credentials& credentials) : peers(credentials) {}
  ~Term() {
    Halt(absl::CancelledError());
    generation_ = nullptr;  // Its last work calls Halt.
  }

  // Breaks off all work. The first status is kept as what this worker saw.
  void Halt(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    if (!halted_.ok()) return;
    halted_ = status;
    requests.Close(status);
    interrupt.Raise();
    peers.Abort();
    stop_.request_stop();
    if (generation_) generation_->Abort();
  }
  // The same, once the last broadcast has been confirmed. A member that leaves sees that through.
  void HaltWhenConfirmed(const absl::Status& status) {
    Generation* const live = generation();
    live == nullptr ? Halt(status) : live->AfterConfirmations([this, status] { Halt(status); });
  }

  absl::Status halted() const {
    const absl::MutexLock lock(&mutex_);
    return halted_;
  }
  void AwaitHalt() const {
    const auto done = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !halted_.ok(); };
    const absl::MutexLock lock(&mutex_, absl::Condition(&done));
  }
  // For work that may outlive it.
  std::stop_token stop_token() const { return stop_.get_token(); }

  // Call once. Fails if it has been halted meanwhile.
  absl::Status Install(std::unique_ptr<Generation> generation) {
    const absl::MutexLock lock(&mutex_);
    generation_ = std::move(generation);
    if (!halted_.ok()) generation_->Abort();
    return halted_;
  }
  // Null until it is connected.
  Generation* generation() const {
    const absl::MutexLock lock(&mutex_);
    return generation_.get();
  }

  std::atomic<uint64_t> number = 0;  // Model.generation, once that is known.
  // Whoever waits on it holds it, and not the term, whose end must not wait for them.
  const std::shared_ptr<Requests> shared_requests = std::make_shared<Requests>();
  Requests& requests = *shared_requests;
  Attendance attendance;
  const Interrupt interrupt;
  PeerClient peers;

 private:
  mutable absl::Mutex mutex_;
  absl::Status halted_ ABSL_GUARDED_BY(mutex_);
  std::stop_source stop_;
  std::unique_ptr<Generation> generation_;
};

}  // namespace shardkeep
