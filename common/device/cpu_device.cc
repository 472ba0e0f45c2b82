#include "common/device/cpu_device.h"

#include "common/base/mapping.h"
#include "common/base/resources.h"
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

}  // namespace

int64_t CpuDevice::FreeBytes() const { return AvailableMemory(); }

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
