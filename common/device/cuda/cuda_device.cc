#include "common/device/cuda/cuda_device.h"

#include <bit>
#include <map>

#include "common/device/cuda/cuda_stream.h"

namespace shardkeep {
namespace {

class CudaBuffer final : public Buffer {
 public:
  CudaBuffer(std::span<std::byte> bytes, std::function<void()> free, FileDescriptor exported = {})
      : bytes_(bytes), free_(std::move(free)), exported_(std::move(exported)) {}
  ~CudaBuffer() override { free_(); }

  std::span<std::byte> bytes() const override { return bytes_; }
  int Export() const override { return exported_.get(); }

 private:
  const std::span<std::byte> bytes_;
  const std::function<void()> free_;
  const FileDescriptor exported_;
};

absl::StatusOr<int64_t> RoundToGranules(CudaApi& api, int64_t bytes) {
  SK_ASSIGN_OR_RETURN(const int64_t granule, api.MemGranularity());
  return (bytes + granule - 1) / granule * granule;
}

// Takes `memory` over, and maps the whole of it, since CUDA maps no less.
absl::StatusOr<std::unique_ptr<Buffer>> Map(const std::shared_ptr<CudaContext>& context,
                                            MemoryHandle memory, int64_t bytes, int64_t rounded,
                                            bool exported) {
  CudaApi& api = context->api();
  absl::StatusOr<FileDescriptor> descriptor = exported ? api.MemExport(memory) : FileDescriptor();
  const auto address = descriptor.ok() ? api.MemMap(memory, rounded) : descriptor.status();
  api.MemRelease(memory).IgnoreError();  // The mapping keeps the memory.
  SK_RETURN_IF_ERROR(address.status());
  const std::span<std::byte> mapped(*address, rounded);
  std::unique_ptr<Buffer> buffer = std::make_unique<CudaBuffer>(
      mapped.first(bytes), [context, mapped] { context->api().MemUnmap(mapped).IgnoreError(); },
      *std::move(descriptor));
  SK_RETURN_IF_ERROR(api.MemSetAccess(mapped));
  return buffer;
}

class CudaFences final : public Fences {
 public:
  explicit CudaFences(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}

  absl::Status Add(const absl::StatusOr<EventHandle>& event) {
    if (event.ok()) events_.push_back(std::make_unique<CudaEvent>(context_, *event));
    return event.status();
  }

  int size() const override { return static_cast<int>(events_.size()); }
  absl::StatusOr<std::string> Export() const override {
    std::string handles;
    for (const auto& event : events_) {
      SK_ASSIGN_OR_RETURN(const auto handle, context_->api().IpcGetEventHandle(event->handle()));
      handles += handle;
    }
    return handles;
  }
  void Record(int fence, Stream& stream) override {
    context_->Note(context_->api().EventRecord(HandleOf(fence), CudaStream::HandleOf(stream)));
  }
  void Wait(int fence, Stream& stream) override { WaitOn(fence, CudaStream::HandleOf(stream)); }
  void WaitOn(int fence, void* stream) override {
    context_->Note(context_->api().StreamWaitEvent(stream, HandleOf(fence)));
  }
  bool Reached(int fence) const override { return events_.at(fence)->Reached(); }

 private:
  EventHandle HandleOf(int fence) const { return events_.at(fence)->handle(); }

  const std::shared_ptr<CudaContext> context_;
  std::vector<std::unique_ptr<CudaEvent>> events_;
};

}  // namespace

// The plain calls that free memory wait for the whole GPU. So GPU memory comes and goes in the
// order of a stream, and host memory is kept for its next use.
class CudaDevice::Heap {
 public:
  explicit Heap(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}
  ~Heap() { ReleaseHost(); }

  // Waits for what `work` gives to the heap's stream.
  absl::Status Run(const std::function<absl::Status(CudaApi&, StreamHandle)>& work) {
    const absl::MutexLock lock(&mutex_);
    if (!stream_) stream_ = std::make_unique<CudaStream>(context_);
    SK_RETURN_IF_ERROR(work(context_->api(), CudaStream::HandleOf(*stream_)));
    stream_->Drain();
    return context_->failure();
  }

  absl::Status Zero(std::span<std::byte> bytes) {
    return Run([&](CudaApi& api, StreamHandle stream) { return api.ZeroAsync(bytes, stream); });
  }

  absl::StatusOr<std::byte*> TakeHost(int64_t bytes) {
    {
      const absl::MutexLock lock(&mutex_);
      if (const auto spare = spare_.extract(bytes)) return spare.mapped();
    }
    return context_->api().MallocHost(bytes);
  }

  void ReleaseHost() {
    std::multimap<int64_t, std::byte*> spare;
    {
      const absl::MutexLock lock(&mutex_);
      spare.swap(spare_);
    }
    for (const auto& [bytes, memory] : spare) context_->api().FreeHost(memory).IgnoreError();
  }

  void KeepHost(int64_t bytes, std::byte* memory) {
    const absl::MutexLock lock(&mutex_);
    spare_.emplace(bytes, memory);
  }

 private:
  const std::shared_ptr<CudaContext> context_;
  absl::Mutex mutex_;
  std::unique_ptr<CudaStream> stream_ ABSL_GUARDED_BY(mutex_);
  std::multimap<int64_t, std::byte*> spare_ ABSL_GUARDED_BY(mutex_);
};

CudaDevice::CudaDevice(std::shared_ptr<CudaApi> api)
    : context_(std::make_shared<CudaContext>(std::move(api))),
      heap_(std::make_shared<Heap>(context_)) {}

int64_t CudaDevice::FreeBytes() const {
  return context_->Note<int64_t>(context_->api().MemGetFree(), 0);
}

void CudaDevice::OnShortage(std::function<void()> release) {
  const absl::MutexLock lock(&mutex_);
  release_ = std::move(release);
}

void CudaDevice::AskForMemory() {
  std::function<void()> release;
  {
    const absl::MutexLock lock(&mutex_);
    release = release_;
  }
  if (release) release();
}

template <typename Allocation>
auto CudaDevice::RetryOnShortage(const Allocation& allocate) {
  auto result = allocate();
  if (!absl::IsResourceExhausted(result.status())) return result;
  AskForMemory();
  return allocate();
}

int64_t CudaDevice::MakeRoom(int64_t wanted) {
  if (const int64_t free = FreeBytes(); free >= wanted) return free;
  AskForMemory();
  return FreeBytes();
}

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::Allocate(int64_t bytes) {
  const auto allocate = [&]() -> absl::StatusOr<std::byte*> {
    std::byte* fresh = nullptr;
    SK_RETURN_IF_ERROR(heap_->Run([&](CudaApi& api, StreamHandle stream) -> absl::Status {
      SK_ASSIGN_OR_RETURN(fresh, api.MallocAsync(bytes, stream));
      return api.ZeroAsync({fresh, static_cast<size_t>(bytes)}, stream);
    }));
    return fresh;
  };
  SK_ASSIGN_OR_RETURN(std::byte* const memory, RetryOnShortage(allocate));
  return std::make_unique<CudaBuffer>(std::span(memory, bytes), [heap = heap_, memory] {
    heap->Run([&](CudaApi& api, StreamHandle stream) { return api.FreeAsync(memory, stream); })
        .IgnoreError();
  });
}

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::AllocateShared(int64_t bytes) {
  SK_ASSIGN_OR_RETURN(const int64_t rounded, RoundToGranules(context_->api(), bytes));
  const auto allocate = [&] {
    FreeBytes();  // This makes the pool behind Allocate give back what it does not use.
    return context_->api().MemCreate(rounded);
  };
  SK_ASSIGN_OR_RETURN(const MemoryHandle memory, RetryOnShortage(allocate));
  SK_ASSIGN_OR_RETURN(auto buffer, Map(context_, memory, bytes, rounded, /*exported=*/true));
  SK_RETURN_IF_ERROR(heap_->Zero(buffer->bytes()));
  return buffer;
}

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::Import(FileDescriptor descriptor, int64_t bytes,
                                                           Mapping::Access /*access*/) {
  SK_ASSIGN_OR_RETURN(const int64_t rounded, RoundToGranules(context_->api(), bytes));
  SK_ASSIGN_OR_RETURN(const MemoryHandle memory, context_->api().MemImport(descriptor.get()));
  return Map(context_, memory, bytes, rounded, /*exported=*/false);
}

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::AllocateStaging(int64_t bytes) {
  // Rounding lets similar sizes reuse a buffer, and wastes at most a sixty-fourth.
  const auto unit = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes / 64) | 256));
  const int64_t rounded = (std::max<int64_t>(bytes, 1) + unit - 1) / unit * unit;
  SK_ASSIGN_OR_RETURN(std::byte* const memory, heap_->TakeHost(rounded));
  return std::make_unique<CudaBuffer>(std::span(memory, bytes), [heap = heap_, rounded, memory] {
    heap->KeepHost(rounded, memory);
  });
}

void CudaDevice::ReleaseStaging() { heap_->ReleaseHost(); }

std::unique_ptr<Stream> CudaDevice::NewStream() { return std::make_unique<CudaStream>(context_); }

std::unique_ptr<Stream> CudaDevice::BorrowStream(void* handle) {
  return std::make_unique<CudaStream>(context_, handle);
}

absl::StatusOr<std::unique_ptr<Fences>> CudaDevice::NewFences(int count, bool exported) {
  auto fences = std::make_unique<CudaFences>(context_);
  const EventKind kind = exported ? EventKind::kInterprocess : EventKind::kPlain;
  for (int i = 0; i < count; ++i)
    SK_RETURN_IF_ERROR(fences->Add(context_->api().EventCreate(kind)));
  return fences;
}

absl::StatusOr<std::unique_ptr<Fences>> CudaDevice::ImportFences(const std::string& exported) {
  auto fences = std::make_unique<CudaFences>(context_);
  for (size_t at = 0; at < exported.size(); at += CudaApi::kIpcHandleBytes) {
    SK_RETURN_IF_ERROR(fences->Add(
        context_->api().IpcOpenEventHandle(exported.substr(at, CudaApi::kIpcHandleBytes))));
  }
  return fences;
}

}  // namespace shardkeep
