#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "client/types.h"
#include "common/base/clock.h"
#include "common/base/mailbox.h"
#include "common/device/cpu_stream.h"
#include "common/net/worker_channel.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// Owns the trainer's channel to its worker, and routes incoming messages to one inbox for each
// handle. A handle names a model, and zero names the worker itself. Thread-safe.
class Connection {
 public:
  using Inbox = Mailbox<v1::WorkerMessage>;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(SessionOptions options);
  ~Connection();

  // The trainer's rank and the job's size, which can change when a kept model resumes.
  struct Place {
    int rank;
    int world_size;
    uint64_t generation = 0;
  };

  const v1::DescribeResponse& worker() const { return options_.channel->worker(); }
  Place place() const;
  void SetPlace(const Place& place);
  // Returns why a model of this trainer could not survive a fault, or an empty string if it could.
  std::string obstacle() const;
  bool unsupervised() const { return options_.unsupervised; }
  // The worker's device, opened in this process.
  Device& device() const { return *options_.device; }
  // Null unless the worker is in this process.
  Handoff* handoff() const { return options_.handoff.get(); }

  // Routes this handle's messages to a new inbox, for as long as the caller holds it. When the
  // channel closes, the inbox is closed with the reason.
  std::shared_ptr<Inbox> Listen(uint64_t handle);
  uint64_t NewHandle() { return ++last_handle_; }
  // Only a trainer with a single model can survive a fault, so obstacle() needs the count.
  void CountModels(int added) { models_ += added; }

  // If sending fails, the inboxes are closed with the reason.
  void Send(uint64_t handle, v1::TrainerMessage message);
  // Waits for a message, and reports the wait as time for which the trainer was blocked.
  absl::StatusOr<v1::WorkerMessage> Receive(Inbox& inbox, const Deadline& deadline);
  // Calls WorkerChannel::AwaitLaunches until the deadline. It fails only if it is interrupted.
  absl::Status AwaitLaunches(uint64_t handle, const Deadline& deadline);
  void NoteWait(int64_t start_ns, int64_t end_ns);
  // The deadline is long enough that the worker's own timeouts, whose errors say more, pass first.
  Deadline NewDeadline() const {
    return Deadline(absl::Milliseconds(2 * worker().timeout_ms() + 4 * worker().lease_ms()));
  }

  // From now on Close messages are dropped.
  void HoldModels() { holds_models_ = true; }
  // Sends Goodbye, and waits for the worker to close the channel. Later calls wait for the first.
  absl::Status Close(Ending ending, const std::string& reason);

 private:
  explicit Connection(SessionOptions options);

  bool forked() const;
  void Dispatch(v1::WorkerMessage message);
  void End(const absl::Status& status);
  absl::Status Explain(const absl::Status& status) const;

  const SessionOptions options_;
  const pid_t pid_;
  std::atomic<uint64_t> last_handle_ = 0;
  std::atomic<int> models_ = 0;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> holds_models_ = false;
  std::once_flag closed_;
  absl::Status close_status_;
  absl::Notification finished_;

  mutable absl::Mutex mutex_;
  Place place_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<Inbox>> inboxes_ ABSL_GUARDED_BY(mutex_);
  google::protobuf::RepeatedPtrField<v1::Interval> waits_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);

  // Runs release_memory, since the trainer's own thread may be busy, or waiting for that memory.
  CpuStream releaser_;
};

}  // namespace shardkeep
