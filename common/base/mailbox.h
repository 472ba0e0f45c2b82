#pragma once

#include <deque>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace shardkeep {

// A queue between threads that can be closed with a reason. Thread-safe.
template <typename Message>
class Mailbox {
 public:
  // Once closed, it drops the message and returns false.
  bool Push(Message message) {
    const absl::MutexLock lock(&mutex_);
    if (closed_.ok()) messages_.push_back(std::move(message));
    return closed_.ok();
  }

  // Returns the next message. Without one, it fails with the reason for closing or a timeout.
  absl::StatusOr<Message> Pop(absl::Duration timeout) {
    const absl::MutexLock lock(&mutex_);
    Await(timeout);
    if (messages_.empty()) return closed_.ok() ? absl::DeadlineExceededError("") : closed_;
    Message message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

  // Returns all queued messages, or none at the timeout. Once the mailbox is closed and empty, it
  // fails with the reason for closing.
  absl::StatusOr<std::deque<Message>> PopAll(absl::Duration timeout) {
    const absl::MutexLock lock(&mutex_);
    Await(timeout);
    if (messages_.empty() && !closed_.ok()) return closed_;
    return std::exchange(messages_, {});
  }

  // Waits until its reader has dealt with all messages and waits for more, or until it is closed.
  bool AwaitIdle(absl::Duration timeout) const {
    const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return (messages_.empty() && waiting_ > 0) || !closed_.ok();
    };
    const absl::MutexLock lock(&mutex_);
    return mutex_.AwaitWithTimeout(absl::Condition(&idle), timeout);
  }

  // Only the first reason is kept. Messages that have arrived can still be taken.
  void Close(const absl::Status& reason) {
    const absl::MutexLock lock(&mutex_);
    closed_.Update(reason);
  }

  bool empty() const {
    const absl::MutexLock lock(&mutex_);
    return messages_.empty();
  }
  absl::Status closed() const {
    const absl::MutexLock lock(&mutex_);
    return closed_;
  }

 private:
  void Await(absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !messages_.empty() || !closed_.ok();
    };
    if (!ready() && timeout > absl::ZeroDuration()) {
      ++waiting_;
      mutex_.AwaitWithTimeout(absl::Condition(&ready), timeout);
      --waiting_;
    }
  }

  mutable absl::Mutex mutex_;
  std::deque<Message> messages_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace shardkeep
