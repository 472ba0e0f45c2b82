#include "common/base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <utility>

namespace shardkeep {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;

constexpr size_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older C libraries lack.

std::byte* RoundDown(std::byte* address, size_t unit) {
  return address - reinterpret_cast<uintptr_t>(address) % unit;
}

// It starts at a multiple of kHugePage, as huge pages require.
absl::StatusOr<std::span<std::byte>> MapHuge(int64_t bytes, int protection, int flags, int fd) {
  void* const reserved =
      mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return SystemError("cannot map ", bytes, " bytes");
  auto* const first = static_cast<std::byte*>(reserved);
  std::byte* const start = RoundDown(first + kHugePage - 1, kHugePage);
  if (mmap(start, bytes, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
    absl::Status failure = SystemError("cannot map ", bytes, " bytes");
    munmap(reserved, bytes + kHugePage);
    return failure;
  }
  std::byte* const end = RoundDown(start + bytes + getpagesize() - 1, getpagesize());
  if (start > first) munmap(first, start - first);
  munmap(end, kHugePage - (start - first));
  madvise(start, bytes, MADV_HUGEPAGE);  // Only a hint.
  return std::span(start, bytes);
}

absl::StatusOr<std::span<std::byte>> Map(int64_t bytes, int protection, int flags, int fd) {
  if (std::cmp_greater_equal(bytes, kHugePage)) return MapHuge(bytes, protection, flags, fd);
  // Small mappings lie side by side, so that the kernel counts them as one against its limit.
  void* const start = mmap(nullptr, bytes, protection, flags, fd, 0);
  if (start == MAP_FAILED) return SystemError("cannot map ", bytes, " bytes");
  return std::span(static_cast<std::byte*>(start), bytes);
}

}  // namespace

absl::StatusOr<Mapping> Mapping::Private(int64_t bytes) {
  SK_ASSIGN_OR_RETURN(auto memory,
                      Map(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
  return Mapping(memory, FileDescriptor());
}

absl::StatusOr<Mapping> Mapping::Shared(int64_t bytes) {
  FileDescriptor fd(memfd_create("shardkeep-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), bytes) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, kSizeSeals | F_SEAL_SEAL) != 0) {
    return SystemError("cannot create ", bytes, " bytes of shared memory");
  }
  SK_ASSIGN_OR_RETURN(auto memory, Map(bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get()));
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
  return Mapping(memory, FileDescriptor());
}

Mapping::Mapping(Mapping&& other) noexcept
    : bytes_(std::exchange(other.bytes_, {})), fd_(std::move(other.fd_)) {}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void Prefault(std::span<std::byte> bytes) {
  // Kernels that lack either advice refuse it, and the pages are then faulted in on first use.
  const auto populate = [](std::byte* from, std::byte* to) {
    from = RoundDown(from, getpagesize());
    madvise(from, to - from, MADV_POPULATE_WRITE);
  };
  std::byte* const end = bytes.data() + bytes.size();
  // Most systems give shared memory no huge pages unless told so, for a range that is not empty.
  for (std::byte* page = RoundDown(bytes.data(), kHugePage); page + kHugePage <= end;
       page += kHugePage) {
    populate(page, page + 1);
    madvise(page, kHugePage, kCollapse);
  }
  populate(bytes.data(), end);
}

}  // namespace shardkeep
