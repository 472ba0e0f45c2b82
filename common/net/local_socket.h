// Unix sockets that carry small messages and descriptors between processes of one user.
//
// They live in the abstract namespace, so a killed process leaves no file behind. That namespace
// has no permissions; both ends check the other's user instead.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// Ends waits on local sockets from another thread. Once raised, it stays raised.
class Interrupt {
 public:
  Interrupt();
  void Raise() const;
  bool raised() const;
  int descriptor() const { return event_.get(); }

 private:
  FileDescriptor event_;
};

// Waits fail with DEADLINE_EXCEEDED, with CANCELLED on an Interrupt, and with UNAVAILABLE when the
// other end has closed.
class LocalSocket {
 public:
  static absl::StatusOr<LocalSocket> Connect(const std::string& name);
  // Adopts a connected socket of the type SOCK_SEQPACKET.
  explicit LocalSocket(FileDescriptor fd) : fd_(std::move(fd)) {}

  // Sends one message, and with it a copy of `descriptor` unless that is negative.
  absl::Status Send(std::span<const std::byte> message, int descriptor = -1) const;
  // Receives one message of exactly this size, and returns any descriptor that came with it.
  absl::StatusOr<FileDescriptor> Receive(std::span<std::byte> message, absl::Duration timeout,
                                         const Interrupt& interrupt) const;

 private:
  FileDescriptor fd_;
};

class LocalListener {
 public:
  // Listens under a fresh random name.
  static absl::StatusOr<LocalListener> Create();

  const std::string& name() const { return name_; }
  absl::StatusOr<LocalSocket> Accept(absl::Duration timeout, const Interrupt& interrupt) const;

 private:
  LocalListener(FileDescriptor fd, std::string name) : fd_(std::move(fd)), name_(std::move(name)) {}

  FileDescriptor fd_;
  std::string name_;
};

// Waits until `fd` can be read.
absl::Status AwaitReadable(int fd, absl::Duration timeout, const Interrupt& interrupt);

template <typename T>
std::span<std::byte> BytesOf(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace shardkeep
