#pragma once

#include <memory>
#include <stop_token>

#include "common/base/mailbox.h"
#include "common/net/local_socket.h"
#include "worker/protocol/exit_barrier.h"
#include "worker/step/data_plane.h"

namespace shardkeep {

// Owns what a worker has for one generation of a model, from connecting until it is halted. Other
// threads use it to reach the generation or to abort it. Thread-safe.
class GenerationScope {
 public:
  using Requests = Mailbox<v1::TrainerMessage>;

  explicit GenerationScope(const Credentials& credentials) : peers(credentials) {}
  ~GenerationScope() {
    Halt(absl::CancelledError());
    data_plane_ = nullptr;  // Its last work calls Halt.
  }

  // Aborts all work. The first status is kept as the cause.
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
  // Halts once the last broadcast has been confirmed, since peers need this member for that.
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
  // Lets work that may outlive this scope learn that it was halted.
  std::stop_token stop_token() const { return stop_.get_token(); }

  // Call this once. It fails if the scope has been halted meanwhile.
  absl::Status Install(std::unique_ptr<DataPlane> data_plane) {
    const absl::MutexLock lock(&mutex_);
    data_plane_ = std::move(data_plane);
    if (!halted_.ok()) data_plane_->Abort();
    return halted_;
  }
  // Returns null until the generation is connected.
  DataPlane* data_plane() const {
    const absl::MutexLock lock(&mutex_);
    return data_plane_.get();
  }

  std::atomic<uint64_t> number = 0;  // Model.generation, once that is known.
  // A thread that waits on the mailbox holds this pointer, and so need not keep the scope alive.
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
