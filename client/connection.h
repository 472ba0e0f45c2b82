#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/types.h"
#include "common/clock.h"
#include "common/mailbox.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// The trainer's one stream to its worker. A thread sorts what arrives into mailboxes. Thread-safe.
class Connection {
 public:
  using Inbox = Mailbox<v1::WorkerMessage>;

  static absl::StatusOr<std::shared_ptr<Connection>> Open(SessionOptions options);
  virtual ~Connection() = default;

  // The trainer's place in the job, which a kept model may change.
  struct Place {
    int rank;
    int world_size;
    uint64_t generation = 0;
  };

  virtual const v1::DescribeResponse& worker() const = 0;
  virtual Place place() const = 0;
  virtual void SetPlace(const Place& place) = 0;
  // Why a model of this trainer could not outlive a fault, or nothing.
  virtual std::string obstacle() const = 0;
  // The worker's device, as this process has it.
  virtual Device& device() const = 0;
  // Null unless the worker is in this process.
  virtual Handoff* handoff() const = 0;

  // Sends messages of this handle to a new mailbox, for as long as the caller holds that. When the
  // stream ends, it is closed with the reason.
  virtual std::shared_ptr<Inbox> Listen(uint64_t handle) = 0;
  virtual uint64_t NewHandle() = 0;
  // For `obstacle`.
  virtual void CountModel() = 0;

  // A failure to send shows in the mailboxes.
  virtual void Send(uint64_t handle, v1::TrainerMessage message) = 0;
  // Waits for a message, and counts the time as the trainer's being blocked.
  virtual absl::StatusOr<v1::WorkerMessage> Receive(Inbox& inbox, const Deadline& deadline) = 0;
  virtual void NoteWait(int64_t start_ns, int64_t end_ns) = 0;
  // Long enough for the worker's own deadlines, whose errors say more, to pass first.
  Deadline NewDeadline() const {
    return Deadline(absl::Milliseconds(2 * worker().timeout_ms() + 4 * worker().lease_ms()));
  }

  // Says goodbye, and waits for the stream to end.
  virtual void Close(bool failed) = 0;
};

}  // namespace shardkeep
