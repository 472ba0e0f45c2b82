#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <optional>

#include "common/clock.h"
#include "tests/support/fake_gpu/kernels.h"
#include "tests/support/fake_gpu/world.h"

namespace shardkeep::fake {
namespace {

constexpr int64_t kGranule = 1 << 16;
constexpr int64_t kCapacity = int64_t{1} << 32;

struct SharedEvent {
  EventKind kind;
  const Process* creator;
  Mark latest = {};
  std::shared_ptr<int64_t> time_ns = nullptr;
};

absl::Status Rule(bool kept, absl::string_view rule) {
  return Require(kept, rule) ? absl::OkStatus() : absl::InternalError(rule);
}

class FakeCuda final : public CudaApi {
 public:
  FakeCuda(std::shared_ptr<World> world, Process& process, int gpu)
      : world_(std::move(world)),
        process_(process),
        info_{DeviceKind::kCuda, gpu, absl::StrCat("fake-", gpu)} {}

  ~FakeCuda() override {
    const std::lock_guard lock(world_->mutex);
    Require(process_.memory.empty() && process_.streams.size() == 1 && events_.empty(),
            "memory, streams and events must be given back");
  }

  const DeviceInfo& info() const override { return info_; }
  absl::Status SetDevice() override { return absl::OkStatus(); }
  absl::StatusOr<int64_t> MemGetFree() override { return kCapacity; }
  absl::StatusOr<int64_t> MemGranularity() override { return kGranule; }

  // A MemoryHandle is the descriptor of a memfd.
  absl::StatusOr<MemoryHandle> MemCreate(int64_t bytes) override {
    SK_RETURN_IF_ERROR(Rule(bytes > 0 && bytes % kGranule == 0, "memory comes in granules"));
    if (bytes > kCapacity) return Exhausted("out of memory");
    const int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
    const std::vector<std::byte> poison(bytes, kPoison);
    if (write(descriptor, poison.data(), bytes) != bytes) return SystemError("cannot write");
    return descriptor;
  }
  absl::StatusOr<FileDescriptor> MemExport(MemoryHandle memory) override {
    return FileDescriptor(fcntl(static_cast<int>(memory), F_DUPFD_CLOEXEC, 0));
  }
  absl::StatusOr<MemoryHandle> MemImport(int descriptor) override {
    return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  }
  absl::StatusOr<std::byte*> MemMap(MemoryHandle memory, int64_t bytes) override {
    struct stat info {};
    fstat(static_cast<int>(memory), &info);
    SK_RETURN_IF_ERROR(Rule(info.st_size == bytes, "memory is mapped whole"));
    return static_cast<std::byte*>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, static_cast<int>(memory), 0));
  }
  absl::Status MemSetAccess(std::span<std::byte> mapped) override {
    const std::lock_guard lock(world_->mutex);
    process_.memory[mapped.data()] = mapped.size();
    return absl::OkStatus();
  }
  absl::Status MemUnmap(std::span<std::byte> mapped) override {
    const std::lock_guard lock(world_->mutex);
    process_.memory.erase(mapped.data());
    munmap(mapped.data(), mapped.size());
    return absl::OkStatus();
  }
  absl::Status MemRelease(MemoryHandle memory) override {
    return Rule(close(static_cast<int>(memory)) == 0, "memory is released once");
  }

  absl::StatusOr<std::byte*> MallocHost(int64_t bytes) override {
    if (bytes > kCapacity) return Exhausted("out of memory");
    auto* memory = new std::byte[bytes];
    std::fill_n(memory, bytes, kPoison);
    const std::lock_guard lock(world_->mutex);
    process_.memory[memory] = bytes;
    return memory;
  }
  absl::StatusOr<std::byte*> MallocAsync(int64_t bytes, StreamHandle /*stream*/) override {
    return MallocHost(bytes);
  }
  absl::Status FreeHost(std::byte* memory) override {
    const std::lock_guard lock(world_->mutex);
    Free(process_, memory);
    return absl::OkStatus();
  }
  absl::Status FreeAsync(std::byte* memory, StreamHandle stream) override {
    return Later(stream, [&process = process_, memory] { Free(process, memory); });
  }

  absl::Status ZeroAsync(std::span<std::byte> memory, StreamHandle stream) override {
    return Later(stream, [&process = process_, memory] {
      if (!Require(process.Holds(memory.data(), memory.size()), "memset needs GPU memory")) return;
      std::fill(memory.begin(), memory.end(), std::byte{0});
    });
  }
  absl::Status MemcpyAsync(std::span<const std::byte> source, std::byte* target,
                           StreamHandle stream) override {
    return Later(stream, [&process = process_, source, target] {
      const size_t size = source.size();
      if (!Require(process.Holds(source.data(), size) && process.Holds(target, size),
                   "a copy needs GPU or pinned memory, or it would block")) {
        return;
      }
      std::copy(source.begin(), source.end(), target);
    });
  }

  absl::StatusOr<StreamHandle> StreamCreate() override {
    const std::lock_guard lock(world_->mutex);
    const auto queue = std::make_shared<Queue>(Queue{&process_});
    process_.streams[queue.get()] = queue;
    return StreamHandle{queue.get()};
  }
  absl::Status StreamDestroy(StreamHandle stream) override {
    const std::lock_guard lock(world_->mutex);
    return Rule(process_.streams.erase(stream) == 1, "a stream is destroyed once");
  }
  absl::Status StreamWaitEvent(StreamHandle stream, EventHandle event) override {
    const std::lock_guard lock(world_->mutex);
    // It is the latest record at the time of this call that counts.
    world_->Enqueue(process_, stream, [&world = *world_, mark = Find(event).latest](bool urgent) {
      return world.Reach(mark, urgent);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<EventHandle> EventCreate(EventKind kind) override {
    const std::lock_guard lock(world_->mutex);
    return Keep(std::make_shared<SharedEvent>(SharedEvent{kind, &process_}));
  }
  absl::Status EventDestroy(EventHandle event) override {
    const std::lock_guard lock(world_->mutex);
    return Rule(events_.erase(event) == 1, "an event is destroyed once");
  }
  absl::Status EventRecord(EventHandle handle, StreamHandle stream) override {
    const std::lock_guard lock(world_->mutex);
    SharedEvent& event = Find(handle);
    event.time_ns = std::make_shared<int64_t>();
    event.latest = world_->Enqueue(process_, stream, [time = event.time_ns](bool) {
      *time = NowNs();
      return true;
    });
    return absl::OkStatus();
  }
  absl::StatusOr<bool> EventQuery(EventHandle event) override {
    const std::lock_guard lock(world_->mutex);
    return world_->Poll(Find(event).latest);
  }
  absl::StatusOr<absl::Duration> EventElapsedTime(EventHandle start, EventHandle end) override {
    const std::lock_guard lock(world_->mutex);
    for (const SharedEvent* event : {&Find(start), &Find(end)}) {
      SK_RETURN_IF_ERROR(
          Rule(event->kind == EventKind::kTiming && event->time_ns && event->latest.reached(),
               "only timing events that have been reached have a time"));
    }
    return absl::Nanoseconds(*Find(end).time_ns - *Find(start).time_ns);
  }
  absl::StatusOr<std::string> IpcGetEventHandle(EventHandle event) override {
    const std::lock_guard lock(world_->mutex);
    SK_RETURN_IF_ERROR(
        Rule(Find(event).kind == EventKind::kInterprocess, "only interprocess events are shared"));
    std::string name = absl::StrCat("event ", world_->names.size());
    name.resize(kIpcHandleBytes);
    world_->names[name] = events_.at(event);
    return name;
  }
  absl::StatusOr<EventHandle> IpcOpenEventHandle(const std::string& handle) override {
    const std::lock_guard lock(world_->mutex);
    auto event = std::static_pointer_cast<SharedEvent>(world_->names.at(handle));
    SK_RETURN_IF_ERROR(Rule(event->creator != &process_, "a process cannot open its own handle"));
    return Keep(std::move(event));
  }

  absl::Status Launch(std::span<const AccumulateTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const CastTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const CompareTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const UpdateTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const SumSquaresTask> tasks, std::byte* scratch,
                      StreamHandle stream) override {
    SK_RETURN_IF_ERROR(Later(
        stream, [scratch] { Require(*scratch == std::byte{0}, "the scratch starts as zeros"); }));
    return LaunchKernel(tasks, stream);
  }
  absl::Status LaunchIdle(absl::Duration duration, StreamHandle stream) override {
    const std::lock_guard lock(world_->mutex);
    world_->Enqueue(process_, stream, [duration, end = std::optional<Deadline>()](bool) mutable {
      if (!end) end.emplace(duration);
      return end->passed();
    });
    return absl::OkStatus();
  }

 private:
  static void Free(Process& process, std::byte* memory) {
    if (Require(process.memory.erase(memory) == 1, "memory is freed once")) delete[] memory;
  }

  absl::Status Later(StreamHandle stream, std::function<void()> work) {
    const std::lock_guard lock(world_->mutex);
    world_->Enqueue(process_, stream, [work = std::move(work)](bool) {
      work();
      return true;
    });
    return absl::OkStatus();
  }

  template <typename Task>
  absl::Status LaunchKernel(std::span<const Task> tasks, StreamHandle stream) {
    const std::lock_guard lock(world_->mutex);
    world_->Enqueue(process_, stream, Kernel(process_, tasks));
    return absl::OkStatus();
  }

  EventHandle Keep(std::shared_ptr<SharedEvent> event) {
    EventHandle handle = event.get();
    events_[handle] = std::move(event);
    return handle;
  }
  SharedEvent& Find(EventHandle event) { return *events_.at(event); }

  const std::shared_ptr<World> world_;
  Process& process_;
  const DeviceInfo info_;
  std::map<EventHandle, std::shared_ptr<SharedEvent>> events_;
};

}  // namespace

std::shared_ptr<CudaApi> World::Cuda(Process& process, int gpu) {
  return std::make_shared<FakeCuda>(shared_from_this(), process, gpu);
}

}  // namespace shardkeep::fake
