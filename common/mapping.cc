#include "common/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace shardkeep {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;

absl::StatusOr<std::span<std::byte>> Map(int64_t bytes, int protection, int flags, int fd) {
  void* address = mmap(nullptr, bytes, protection, flags, fd, 0);
  if (address == MAP_FAILED) return SystemError("cannot map ", bytes, " bytes");
  return std::span(static_cast<std::byte*>(address), bytes);
}

}  // namespace

absl::StatusOr<Mapping> Mapping::Private(int64_t bytes) {
  SK_ASSIGN_OR_RETURN(auto memory,
                      Map(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);  // Only a hint.
  return Mapping(memory, FileDescriptor());
}

absl::StatusOr<Mapping> Mapping::Shared(int64_t bytes) {
  FileDescriptor fd(memfd_create("shardkeep-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), bytes) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, kSizeSeals | F_SEAL_SEAL) != 0) {
    return SystemError("cannot create ", bytes, " bytes of shared memory");
  }
  SK_ASSIGN_OR_RETURN(auto memory, Map(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get()));
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  return Mapping(memory, std::move(fd));
}

absl::StatusOr<Mapping> Mapping::Import(FileDescriptor fd, Access access) {
  struct stat info {};
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSizeSeals) != kSizeSeals || fstat(fd.get(), &info) != 0) {
    return Invalid("the descriptor is not shared memory of a sealed size.");
  }
  const int protection = access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE;
  SK_ASSIGN_OR_RETURN(auto memory, Map(info.st_size, protection, MAP_SHARED, fd.get()));
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  return Mapping(memory, FileDescriptor());
}

Mapping::Mapping(Mapping&& other) noexcept
    : bytes_(std::exchange(other.bytes_, {})), fd_(std::move(other.fd_)) {}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void Prefault(std::span<std::byte> bytes) {
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  // Kernels before 5.14 refuse, and the pages are then faulted in on first use.
  madvise(bytes.data() - into_page, bytes.size() + into_page, MADV_POPULATE_WRITE);
}

}  // namespace shardkeep
