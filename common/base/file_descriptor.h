#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "common/status.h"

namespace shardkeep {

// Owns a descriptor.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  // Gives the descriptor to a new owner.
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// The failure of the system call that has just set errno.
template <typename... Parts>
absl::Status SystemError(const Parts&... what) {
  const int error = errno;
  return {error == ENOMEM ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kUnavailable,
          absl::StrCat(what..., ": ", std::generic_category().message(error))};
}

}  // namespace shardkeep
