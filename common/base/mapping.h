#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// Owns mapped host memory. New memory reads as zeros, and costs nothing until it is touched.
class Mapping {
 public:
  enum class Access { kRead, kReadWrite };

  // Private to this process.
  static absl::StatusOr<Mapping> Private(int64_t bytes);
  // A memfd that other processes can map. It does not count against the size of /dev/shm.
  static absl::StatusOr<Mapping> Shared(int64_t bytes);
  // Maps another process's Shared memory. Its size must be sealed, so that no access can fault.
  static absl::StatusOr<Mapping> Import(FileDescriptor fd, Access access);

  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }
  // The memfd of Shared memory, and otherwise -1.
  int descriptor() const { return fd_.get(); }

 private:
  Mapping(std::span<std::byte> bytes, FileDescriptor fd) : bytes_(bytes), fd_(std::move(fd)) {}

  std::span<std::byte> bytes_;
  FileDescriptor fd_;
};

// Faults a part of a mapping in at once, which is much cheaper than page by page. It uses huge
// pages if it can, and the first may begin before `bytes`.
void Prefault(std::span<std::byte> bytes);

}  // namespace shardkeep
