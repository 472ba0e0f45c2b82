#include "client/internal/connection.h"

#include <unistd.h>

#include "client/internal/daemon_channel.h"
#include "common/device/device.h"
#include "common/status.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kInterruptCheck = absl::Milliseconds(100);
constexpr absl::Duration kWaitingNotice = absl::Seconds(1);

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(SessionOptions options) {
  if (!options.channel) {
    SK_ASSIGN_OR_RETURN(options.channel, ConnectToDaemon(options));
  }
  if (const v1::DescribeResponse& worker = options.channel->worker(); !options.device) {
    SK_ASSIGN_OR_RETURN(options.device, OpenDevice(worker.device(), 0, worker.device_uuid()));
  }
  // A forked child has none of the threads that the destructor would wait for.
  const auto destroy = [](const Connection* connection) {
    if (!connection->forked()) delete connection;
  };
  return std::shared_ptr<Connection>(new Connection(std::move(options)), destroy);
}

Connection::Connection(SessionOptions options)
    : options_(std::move(options)), pid_(getpid()), place_{worker().rank(), worker().world_size()} {
  options_.channel->Listen(
      {std::bind_front(&Connection::Dispatch, this), std::bind_front(&Connection::End, this)});
}

Connection::~Connection() { options_.channel->Close(); }

Connection::Place Connection::place() const {
  const absl::MutexLock lock(&mutex_);
  return place_;
}

void Connection::SetPlace(const Place& place) {
  const absl::MutexLock lock(&mutex_);
  place_ = place;
}

std::string Connection::obstacle() const {
  return models_ > 1 ? "its trainer has wrapped more than one model. Loop over job.steps(), which "
                       "keeps them all as one, or train each in a job of its own"
                     : "";
}

std::shared_ptr<Connection::Inbox> Connection::Listen(uint64_t handle) {
  auto inbox = std::make_shared<Inbox>();
  const absl::MutexLock lock(&mutex_);
  std::erase_if(inboxes_, [](const auto& entry) { return entry.second.expired(); });
  inboxes_[handle] = inbox;
  inbox->Close(ended_);
  return inbox;
}

void Connection::Send(uint64_t handle, v1::TrainerMessage message) {
  if (forked() || (holds_models_ && message.has_close())) return;
  message.set_handle(handle);
  {
    const absl::MutexLock lock(&mutex_);
    message.mutable_waits()->Swap(&waits_);
  }
  options_.channel->Send(std::move(message));
}

absl::StatusOr<v1::WorkerMessage> Connection::Receive(Inbox& inbox, const Deadline& deadline) {
  if (forked()) {
    return Refused("a forked process cannot wait for its parent's worker. Train in the parent.");
  }
  for (Deadline notice(kWaitingNotice);;) {
    const int64_t start_ns = NowNs();
    auto message = inbox.Pop(std::min(deadline.left(), kInterruptCheck));
    NoteWait(start_ns, NowNs());
    if (!absl::IsDeadlineExceeded(message.status())) return message;
    if (deadline.passed()) {
      return TimedOut("rank ", worker().rank(), "'s worker has not answered for ",
                      absl::FormatDuration(deadline.length()), ". Look at its log.");
    }
    SK_RETURN_IF_ERROR(CheckInterrupt(options_));
    if (!notice.passed()) continue;
    notice = Deadline(kWaitingNotice);
    v1::TrainerMessage waiting;
    waiting.mutable_waiting()->set_milliseconds(absl::ToInt64Milliseconds(deadline.elapsed()));
    Send(0, std::move(waiting));
  }
}

absl::Status Connection::AwaitLaunches(uint64_t handle, const Deadline& deadline) {
  for (bool done = forked(); !done && !deadline.passed();) {
    const int64_t start_ns = NowNs();
    done = options_.channel->AwaitLaunches(handle, std::min(deadline.left(), kInterruptCheck));
    NoteWait(start_ns, NowNs());
    if (!done) SK_RETURN_IF_ERROR(CheckInterrupt(options_));
  }
  return absl::OkStatus();
}

void Connection::NoteWait(int64_t start_ns, int64_t end_ns) {
  const absl::MutexLock lock(&mutex_);
  v1::Interval& wait = *waits_.Add();
  wait.set_start_ns(start_ns);
  wait.set_end_ns(end_ns);
}

absl::Status Connection::Close(Ending ending, const std::string& reason) {
  if (forked()) return absl::OkStatus();
  std::call_once(closed_, [&] {
    closing_ = true;
    releaser_.Drain();
    v1::TrainerMessage message;
    message.mutable_goodbye()->set_ending(static_cast<v1::Goodbye::Ending>(ending));
    message.mutable_goodbye()->set_reason(reason);
    Send(0, std::move(message));
    if (!finished_.WaitForNotificationWithTimeout(absl::Milliseconds(worker().lease_ms()))) {
      options_.channel->Close();
    }
    if (options_.on_closed) close_status_ = options_.on_closed(ending, reason);
  });
  return close_status_;
}

bool Connection::forked() const { return getpid() != pid_; }

void Connection::Dispatch(v1::WorkerMessage message) {
  if (message.has_release_memory()) {
    return releaser_.RunOnHost([this] {
      if (options_.release_memory && !closing_) options_.release_memory();
      v1::TrainerMessage answer;
      answer.mutable_memory_released();
      Send(0, std::move(answer));
    });
  }
  const absl::MutexLock lock(&mutex_);
  const auto found = inboxes_.find(message.handle());
  const auto inbox = found == inboxes_.end() ? nullptr : found->second.lock();
  if (inbox) inbox->Push(std::move(message));
}

void Connection::End(const absl::Status& status) {
  const absl::Status reason = Explain(status);
  const absl::MutexLock lock(&mutex_);
  ended_ = reason;
  for (const auto& [handle, weak] : inboxes_) {
    if (const auto inbox = weak.lock()) inbox->Close(reason);
  }
  finished_.Notify();
}

absl::Status Connection::Explain(const absl::Status& status) const {
  if (closing_) return Refused("the session with the worker has been closed.");
  if (absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
      absl::IsResourceExhausted(status)) {
    return status;
  }
  return Aborted("rank ", worker().rank(),
                 "'s worker is dead or frozen, or has given this trainer up as frozen (",
                 status.message(), "). Look at its log.");
}

}  // namespace shardkeep
