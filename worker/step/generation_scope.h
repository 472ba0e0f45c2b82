#pragma once

#include <memory>
#include <stop_token>

#include "common/base/mailbox.h"
#include "common/net/local_socket.h"
#include "worker/protocol/exit_barrier.h"
#include "worker/step/data_plane.h"

namespace shardkeep {

// One generation's time on a worker, from connecting until it is halted: all that another thread
// needs in order to reach it, or to break it off. Thread-safe.
class GenerationScope {
 public:
  using Requests = Mailbox<v1::TrainerMessage>;

  explicit GenerationScope(const Credentials& credentials) : peers(credentials) {}
  ~GenerationScope() {
    Halt(absl::CancelledError());
    data_plane_ = nullptr;  // Its last work calls Halt.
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
    if (data_plane_) data_plane_->Abort();
  }
  // The same, once the last broadcast has been confirmed. A member that leaves sees that through.
  void HaltWhenConfirmed(const absl::Status& status) {
    DataPlane* const live = data_plane();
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
  absl::Status Install(std::unique_ptr<DataPlane> data_plane) {
    const absl::MutexLock lock(&mutex_);
    data_plane_ = std::move(data_plane);
    if (!halted_.ok()) data_plane_->Abort();
    return halted_;
  }
  // Null until it is connected.
  DataPlane* data_plane() const {
    const absl::MutexLock lock(&mutex_);
    return data_plane_.get();
  }

  std::atomic<uint64_t> number = 0;  // Model.generation, once that is known.
  // Whoever waits on it holds it, and not the term, whose end must not wait for them.
  const std::shared_ptr<Requests> shared_requests = std::make_shared<Requests>();
  Requests& requests = *shared_requests;
  ExitBarrier exit_barrier;
  const Interrupt interrupt;
  PeerClient peers;

 private:
  mutable absl::Mutex mutex_;
  absl::Status halted_ ABSL_GUARDED_BY(mutex_);
  std::stop_source stop_;
  std::unique_ptr<DataPlane> data_plane_;
};

}  // namespace shardkeep
