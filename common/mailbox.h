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
  // Does nothing once closed.
  void Push(Message message) {
    const absl::MutexLock lock(&mutex_);
    if (closed_.ok()) messages_.push_back(std::move(message));
  }

  // The next message. When none is left: the reason for closing, or DEADLINE_EXCEEDED.
  absl::StatusOr<Message> Pop(absl::Duration timeout) {
    const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return !messages_.empty() || !closed_.ok();
    };
    const absl::MutexLock lock(&mutex_);
    if (!ready() && timeout > absl::ZeroDuration()) {
      mutex_.AwaitWithTimeout(absl::Condition(&ready), timeout);
    }
    if (messages_.empty()) return closed_.ok() ? absl::DeadlineExceededError("") : closed_;
    Message message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

  // The first reason stands. Messages that have arrived can still be taken.
  void Close(const absl::Status& reason) {
    const absl::MutexLock lock(&mutex_);
    closed_.Update(reason);
  }

  absl::Status closed() const {
    const absl::MutexLock lock(&mutex_);
    return closed_;
  }

 private:
  mutable absl::Mutex mutex_;
  std::deque<Message> messages_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
