#include "worker/device/cuda/cuda_device.h"

#include <bit>
#include <map>

#include "worker/device/cuda/cuda_stream.h"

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
  void Wait(int fence, Stream& stream) override {
    context_->Note(context_->api().StreamWaitEvent(CudaStream::HandleOf(stream), HandleOf(fence)));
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
  ~Heap() {
    for (const auto& [bytes, memory] : spare_) context_->api().FreeHost(memory).IgnoreError();
  }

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
    const absl::MutexLock lock(&mutex_);
    const auto spare = spare_.extract(bytes);
    return spare ? spare.mapped() : context_->api().MallocHost(bytes);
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

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::Allocate(int64_t bytes) {
  std::byte* memory = nullptr;
  SK_RETURN_IF_ERROR(heap_->Run([&](CudaApi& api, StreamHandle stream) -> absl::Status {
    SK_ASSIGN_OR_RETURN(memory, api.MallocAsync(bytes, stream));
    return api.ZeroAsync({memory, static_cast<size_t>(bytes)}, stream);
  }));
  return std::make_unique<CudaBuffer>(std::span(memory, bytes), [heap = heap_, memory] {
    heap->Run([&](CudaApi& api, StreamHandle stream) { return api.FreeAsync(memory, stream); })
        .IgnoreError();
  });
}

absl::StatusOr<std::unique_ptr<Buffer>> CudaDevice::AllocateShared(int64_t bytes) {
  SK_ASSIGN_OR_RETURN(const int64_t rounded, RoundToGranules(context_->api(), bytes));
  SK_ASSIGN_OR_RETURN(const MemoryHandle memory, context_->api().MemCreate(rounded));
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
  const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  SK_ASSIGN_OR_RETURN(std::byte* const memory, heap_->TakeHost(rounded));
  return std::make_unique<CudaBuffer>(std::span(memory, bytes), [heap = heap_, rounded, memory] {
    heap->KeepHost(rounded, memory);
  });
}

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
