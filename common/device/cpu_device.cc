#include "common/device/cpu_device.h"

#include <fstream>
#include <limits>
#include <optional>

#include "common/base/mapping.h"
#include "common/device/cpu_stream.h"

namespace shardkeep {
namespace {

class CpuBuffer final : public Buffer {
 public:
  explicit CpuBuffer(Mapping mapping) : mapping_(std::move(mapping)) {}

  std::span<std::byte> bytes() const override { return mapping_.bytes(); }
  int Export() const override { return mapping_.descriptor(); }

 private:
  Mapping mapping_;
};

absl::StatusOr<std::unique_ptr<Buffer>> Own(absl::StatusOr<Mapping> mapping) {
  if (!mapping.ok()) return mapping.status();
  return std::make_unique<CpuBuffer>(*std::move(mapping));
}

// Returns the number after the word `key` in a file, or at its start if there is no key.
std::optional<int64_t> ReadNumber(const char* path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int64_t CpuDevice::FreeBytes() const {
  const auto available_kib = ReadNumber("/proc/meminfo", "MemAvailable:");
  int64_t free = available_kib ? *available_kib * 1024 : std::numeric_limits<int64_t>::max();
  if (const auto limit = ReadNumber("/sys/fs/cgroup/memory.max")) {
    // The page cache counts towards the group's usage too, but the kernel can reclaim it.
    const int64_t held = ReadNumber("/sys/fs/cgroup/memory.stat", "anon").value_or(0) +
                         ReadNumber("/sys/fs/cgroup/memory.stat", "shmem").value_or(0);
    free = std::min(free, *limit - held);
  }
  return free;
}

absl::StatusOr<std::unique_ptr<Buffer>> CpuDevice::Allocate(int64_t bytes) {
  return Own(Mapping::Private(bytes));
}

absl::StatusOr<std::unique_ptr<Buffer>> CpuDevice::AllocateShared(int64_t bytes) {
  return Own(Mapping::Shared(bytes));
}

void CpuDevice::Commit(std::span<std::byte> bytes) { Prefault(bytes); }

absl::StatusOr<std::unique_ptr<Buffer>> CpuDevice::Import(FileDescriptor descriptor, int64_t bytes,
                                                          Mapping::Access access) {
  SK_ASSIGN_OR_RETURN(auto buffer, Own(Mapping::Import(std::move(descriptor), access)));
  if (std::ssize(buffer->bytes()) != bytes) return Invalid("the shared memory has another size.");
  return buffer;
}

std::unique_ptr<Stream> CpuDevice::BorrowStream(void* /*handle*/) {
  return std::make_unique<CpuStream>(/*own_thread=*/false);
}

std::unique_ptr<Stream> CpuDevice::NewStream() { return std::make_unique<CpuStream>(); }

}  // namespace shardkeep
