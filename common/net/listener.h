// Accepts connections for all of the daemons' ports, such that callers who are idle, slow or too
// many cannot keep the others out.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "common/base/clock.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// What a server does with one connection until it has answered the caller, or knows who that is.
class Visit {
 public:
  enum class Next { kRead, kWrite, kHangUp, kDone };

  virtual ~Visit() = default;
  // Does what it can on the non-blocking `socket`, and says what to wait for. It is called at the
  // start, when that has come, and about once a second. With kDone it may take the socket.
  virtual Next Advance(FileDescriptor& socket) = 0;
};

// Runs all visits on one thread. They may hold only a share of the process's descriptors, and
// beyond that the oldest is cut off to make room. When the process has no descriptors left, callers
// wait in the system's queue until it has.
class Listener {
 public:
  // Whether callers may have the process's last descriptors. Those who stay for long must not,
  // since a daemon needs some for its files and its probes.
  enum class Reserve { kKeep, kUse };
  using NewVisit = std::function<std::unique_ptr<Visit>()>;

  // `sockets` must be listening and non-blocking.
  Listener(std::vector<FileDescriptor> sockets, Reserve reserve, NewVisit new_visit);
  ~Listener();

 private:
  enum class Intake { kOpen, kPaused };
  struct Visitor {
    FileDescriptor socket;
    std::unique_ptr<Visit> visit;
    Deadline grace;  // It is not cut off before this.
    Visit::Next next = Visit::Next::kRead;
  };

  void Serve();
  Intake AcceptFrom(const FileDescriptor& socket);
  bool HasRoom() const;
  // Returns false if no visitor may be cut off yet.
  bool CutOffOldest();

  const std::vector<FileDescriptor> sockets_;
  const Reserve reserve_;
  const NewVisit new_visit_;
  std::atomic<bool> stopping_ = false;
  // Only `thread_` uses these two.
  std::list<Visitor> visitors_;  // Oldest first.
  Deadline next_warning_{absl::ZeroDuration()};
  std::thread thread_;
};

}  // namespace shardkeep
