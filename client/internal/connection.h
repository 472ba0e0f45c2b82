#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "client/types.h"
#include "common/base/clock.h"
#include "common/base/mailbox.h"
#include "common/device/cpu_stream.h"
#include "common/net/worker_channel.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// The trainer's one line to its worker. It sorts what arrives into mailboxes. Thread-safe.
class Connection {
 public:
  using Inbox = Mailbox<v1::WorkerMessage>;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(SessionOptions options);
  ~Connection();

  // The trainer's place in the job, which a kept model may change.
  struct Place {
    int rank;
    int world_size;
    uint64_t generation = 0;
  };

  const v1::DescribeResponse& worker() const { return options_.line->worker(); }
  Place place() const;
  void SetPlace(const Place& place);
  // Why a model of this trainer could not outlive a fault, or nothing.
  std::string obstacle() const;
  // The worker's device, as this process has it.
  Device& device() const { return *options_.device; }
  // Null unless the worker is in this process.
  Handoff* handoff() const { return options_.handoff.get(); }

  // Sends messages of this handle to a new mailbox, for as long as the caller holds that. When the
  // line ends, it is closed with the reason.
  std::shared_ptr<Inbox> Listen(uint64_t handle);
  uint64_t NewHandle() { return ++last_handle_; }
  // For `obstacle`.
  void CountModel() { ++models_; }

  // A failure to send shows in the mailboxes.
  void Send(uint64_t handle, v1::TrainerMessage message);
  // Waits for a message, and counts the time as the trainer's being blocked.
  absl::StatusOr<v1::WorkerMessage> Receive(Inbox& inbox, const Deadline& deadline);
  // As in WorkerChannel. It fails only if it is interrupted.
  absl::Status AwaitLaunches(uint64_t handle, const Deadline& deadline);
  void NoteWait(int64_t start_ns, int64_t end_ns);
  // Long enough for the worker's own deadlines, whose errors say more, to pass first.
  Deadline NewDeadline() const {
    return Deadline(absl::Milliseconds(2 * worker().timeout_ms() + 4 * worker().lease_ms()));
  }

  // Says goodbye, and waits for the line to end.
  void Close(bool failed);

 private:
  explicit Connection(SessionOptions options);

  bool forked() const;
  void Sort(v1::WorkerMessage message);
  void End(const absl::Status& status);
  absl::Status Explain(const absl::Status& status) const;

  const SessionOptions options_;
  const pid_t pid_;
  std::atomic<uint64_t> last_handle_ = 0;
  std::atomic<int> models_ = 0;
  std::atomic<bool> closing_ = false;
  absl::Notification finished_;

  mutable absl::Mutex mutex_;
  Place place_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, std::weak_ptr<Inbox>> inboxes_ ABSL_GUARDED_BY(mutex_);
  google::protobuf::RepeatedPtrField<v1::Interval> waits_ ABSL_GUARDED_BY(mutex_);
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);

  CpuStream releaser_;  // The trainer's own thread may be busy, or waiting for that very memory.
};

}  // namespace shardkeep
