#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <optional>

#include "common/base/clock.h"
#include "tests/support/fake_gpu/kernels.h"
#include "tests/support/fake_gpu/world.h"

namespace shardkeep::fake {
namespace {

constexpr int64_t kGranule = 1 << 16;
constexpr int64_t kMostPinnedBytes = int64_t{1} << 32;

struct SharedEvent {
  EventKind kind;
  const Process* creator;
  bool destroyed = false;  // Its creator has destroyed it, which ends it for all processes.
  Mark latest = {};
  std::shared_ptr<int64_t> time_ns = nullptr;
};

absl::Status Rule(bool kept, absl::string_view rule) {
  return Require(kept, rule) ? absl::OkStatus() : absl::InternalError(rule);
}

struct stat InfoOf(int descriptor) {
  struct stat info {};
  fstat(descriptor, &info);
  return info;
}

class FakeCuda final : public CudaApi {
 public:
  FakeCuda(std::shared_ptr<World> world, Process& process, int gpu)
      : world_(std::move(world)),
        process_(process),
        info_{DeviceKind::kCuda, gpu, absl::StrCat("fake-", gpu)} {}

  ~FakeCuda() override {
    const Lock lock(world_->mutex);
    Require(!process_.fault.ok() ||
                (process_.memory.empty() && process_.streams.size() == 1 && events_.empty()),
            "memory, streams and events must be given back");
  }

  const DeviceInfo& info() const override { return info_; }
  absl::Status SetDevice() override { return absl::OkStatus(); }
  absl::StatusOr<int64_t> MemGetFree() override {
    const Lock lock(world_->mutex);
    return world_->FreeBytes(info_.index);
  }
  absl::StatusOr<int64_t> MemGranularity() override { return kGranule; }

  // A MemoryHandle is the descriptor of a memfd. The memory lasts until no process has it.
  absl::StatusOr<MemoryHandle> MemCreate(int64_t bytes) override {
    SK_RETURN_IF_ERROR(Rule(bytes > 0 && bytes % kGranule == 0, "memory comes in granules"));
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(auto charge, world_->Charge(info_.index, bytes));
    const int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
    const std::vector<std::byte> poison(bytes, kPoison);
    if (write(descriptor, poison.data(), bytes) != bytes) return SystemError("cannot write");
    world_->exported[InfoOf(descriptor).st_ino] = handles_[descriptor] = std::move(charge);
    return descriptor;
  }
  absl::StatusOr<FileDescriptor> MemExport(MemoryHandle memory) override {
    return FileDescriptor(fcntl(static_cast<int>(memory), F_DUPFD_CLOEXEC, 0));
  }
  absl::StatusOr<MemoryHandle> MemImport(int descriptor) override {
    const Lock lock(world_->mutex);
    if (process_.imports_nothing) return Refused("that GPU is out of reach");
    const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    handles_[own] = world_->exported[InfoOf(own).st_ino].lock();
    return own;
  }
  absl::StatusOr<std::byte*> MemMap(MemoryHandle memory, int64_t bytes) override {
    const auto descriptor = static_cast<int>(memory);
    SK_RETURN_IF_ERROR(Rule(InfoOf(descriptor).st_size == bytes, "memory is mapped whole"));
    void* const alias = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    const Lock lock(world_->mutex);
    const auto unmap = [bytes, charge = handles_.at(memory)](void* held) { munmap(held, bytes); };
    std::byte* const address =
        world_->Map(process_, static_cast<std::byte*>(alias), bytes, {alias, unmap});
    inaccessible_.insert(process_.memory.extract(address));
    return address;
  }
  absl::Status MemSetAccess(std::span<std::byte> mapped) override {
    const Lock lock(world_->mutex);
    process_.memory.insert(inaccessible_.extract(mapped.data()));
    return absl::OkStatus();
  }
  absl::Status MemUnmap(std::span<std::byte> mapped) override {
    const Lock lock(world_->mutex);
    process_.memory.erase(mapped.data());
    return absl::OkStatus();
  }
  absl::Status MemRelease(MemoryHandle memory) override {
    const Lock lock(world_->mutex);
    handles_.erase(memory);
    return Rule(close(static_cast<int>(memory)) == 0, "memory is released once");
  }

  absl::StatusOr<std::byte*> MallocHost(int64_t bytes) override {
    if (bytes > kMostPinnedBytes) return Exhausted("out of memory");
    auto* memory = new std::byte[bytes];
    std::fill_n(memory, bytes, kPoison);
    const Lock lock(world_->mutex);
    process_.pinned_bytes += bytes;
    const auto free = [&process = process_, bytes](std::byte* held) {
      process.pinned_bytes -= bytes;
      delete[] held;
    };
    process_.memory[memory] = {static_cast<size_t>(bytes), memory, {memory, free}};
    return memory;
  }
  absl::StatusOr<std::byte*> MallocAsync(int64_t bytes, StreamHandle /*stream*/) override {
    return world_->Malloc(process_, info_.index, bytes);
  }
  absl::Status FreeHost(std::byte* memory) override {
    world_->Free(process_, memory);
    return absl::OkStatus();
  }
  absl::Status FreeAsync(std::byte* memory, StreamHandle stream) override {
    return Later(stream, [&process = process_, memory] {
      Require(process.memory.erase(memory) == 1, "memory is freed once");
    });
  }

  absl::Status ZeroAsync(std::span<std::byte> memory, StreamHandle stream) override {
    return Later(stream, [&process = process_, memory] {
      if (!Require(process.Holds(memory.data(), memory.size()), "memset needs GPU memory")) return;
      std::fill_n(process.Resolve(memory.data(), memory.size()), memory.size(), std::byte{0});
    });
  }
  absl::Status MemcpyAsync(std::span<const std::byte> source, std::byte* target,
                           StreamHandle stream) override {
    const auto bytes = std::ssize(source);
    return Memcpy2DAsync({source.data(), bytes, target, bytes, bytes, 1}, stream);
  }
  absl::Status Memcpy2DAsync(const RowsTask& task, StreamHandle stream) override {
    SK_RETURN_IF_ERROR(Rule(task.row_bytes <= std::min(task.source_pitch, task.target_pitch),
                            "a row is no longer than its pitch"));
    return Later(stream, [&process = process_, task] {
      for (int64_t row = 0; row < task.rows && task.row_bytes > 0; ++row) {
        const std::byte* from =
            process.Resolve(task.source + row * task.source_pitch, task.row_bytes);
        std::byte* to = process.Resolve(task.target + row * task.target_pitch, task.row_bytes);
        if (!Require(from != nullptr && to != nullptr,
                     "a copy needs GPU or pinned memory, or it would block")) {
          return;
        }
        std::copy_n(from, task.row_bytes, to);
      }
    });
  }

  absl::StatusOr<StreamHandle> StreamCreate() override {
    const Lock lock(world_->mutex);
    const auto queue = std::make_shared<Queue>(Queue{&process_});
    process_.streams[queue.get()] = queue;
    return StreamHandle{queue.get()};
  }
  absl::Status StreamDestroy(StreamHandle stream) override {
    const Lock lock(world_->mutex);
    return Rule(process_.streams.erase(stream) == 1, "a stream is destroyed once");
  }
  absl::Status StreamWaitEvent(StreamHandle stream, EventHandle handle) override {
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(const SharedEvent* event, Find(handle));
    // It is the latest record at the time of this call that counts.
    world_->Enqueue(process_, stream, [&world = *world_, mark = event->latest](bool urgent) {
      return world.Reach(mark, urgent);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<EventHandle> EventCreate(EventKind kind) override {
    const Lock lock(world_->mutex);
    ++process_.events_made;
    return Keep(std::make_shared<SharedEvent>(SharedEvent{kind, &process_}));
  }
  absl::Status EventDestroy(EventHandle handle) override {
    const Lock lock(world_->mutex);
    const auto entry = events_.extract(handle);
    SK_RETURN_IF_ERROR(Rule(!entry.empty(), "an event is destroyed once"));
    (*entry.mapped())->destroyed |= (*entry.mapped())->creator == &process_;
    return absl::OkStatus();
  }
  absl::Status EventRecord(EventHandle handle, StreamHandle stream) override {
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(SharedEvent * event, Find(handle));
    event->time_ns = std::make_shared<int64_t>();
    event->latest = world_->Enqueue(process_, stream, [time = event->time_ns](bool) {
      *time = NowNs();
      return true;
    });
    return absl::OkStatus();
  }
  absl::StatusOr<bool> EventQuery(EventHandle handle) override {
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(const SharedEvent* event, Find(handle));
    return world_->Poll(event->latest);
  }
  absl::StatusOr<absl::Duration> EventElapsedTime(EventHandle first, EventHandle last) override {
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(const SharedEvent* start, Find(first));
    SK_ASSIGN_OR_RETURN(const SharedEvent* end, Find(last));
    for (const SharedEvent* event : {start, end}) {
      SK_RETURN_IF_ERROR(
          Rule(event->kind == EventKind::kTiming && event->time_ns && event->latest.reached(),
               "only timing events that have been reached have a time"));
    }
    return absl::Nanoseconds(*end->time_ns - *start->time_ns);
  }
  absl::StatusOr<std::string> IpcGetEventHandle(EventHandle handle) override {
    const Lock lock(world_->mutex);
    SK_ASSIGN_OR_RETURN(const SharedEvent* event, Find(handle));
    SK_RETURN_IF_ERROR(
        Rule(event->kind == EventKind::kInterprocess, "only interprocess events are shared"));
    std::string name = absl::StrCat("event ", world_->names.size());
    name.resize(kIpcHandleBytes);
    world_->names[name] = *events_.at(handle);
    return name;
  }
  absl::StatusOr<EventHandle> IpcOpenEventHandle(const std::string& handle) override {
    const Lock lock(world_->mutex);
    auto event = std::static_pointer_cast<SharedEvent>(world_->names.at(handle));
    SK_RETURN_IF_ERROR(Rule(event->creator != &process_, "a process cannot open its own handle"));
    if (event->destroyed) return Dead();
    return Keep(std::move(event));
  }

  absl::Status Launch(std::span<const AccumulateTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const CastTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const SumTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const CompareTask> tasks, StreamHandle stream) override {
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const UpdateTask> tasks, StreamHandle stream) override {
    {
      const Lock lock(world_->mutex);
      world_->paused |= std::exchange(process_.pause_at_next_update, false);
    }
    return LaunchKernel(tasks, stream);
  }
  absl::Status Launch(std::span<const FoldTask> tasks, std::byte* scratch,
                      StreamHandle stream) override {
    SK_RETURN_IF_ERROR(Later(stream, [&process = process_, scratch] {
      Require(*process.Resolve(scratch, 1) == std::byte{0}, "the scratch starts as zeros");
    }));
    return LaunchKernel(tasks, stream);
  }
  absl::Status LaunchIdle(absl::Duration duration, StreamHandle stream) override {
    return Enqueue(stream, [duration, end = std::optional<Deadline>()](bool) mutable {
      if (!end) end.emplace(duration);
      return end->passed();
    });
  }
  absl::Status LaunchHostFunc(std::function<void()> work, StreamHandle stream) override {
    return Later(stream, std::move(work));
  }

 private:
  using Lock = World::Lock;
  using Shared = std::shared_ptr<SharedEvent>;

  static absl::Status Dead() {
    return absl::InternalError("the event's exporter has destroyed it.");
  }

  absl::Status Enqueue(StreamHandle stream, Queue::Operation operation) {
    Lock lock(world_->mutex);
    world_->AwaitTurn(process_, lock);
    if (process_.fault.ok()) world_->Enqueue(process_, stream, std::move(operation));
    return process_.fault;
  }

  absl::Status Later(StreamHandle stream, std::function<void()> work) {
    return Enqueue(stream, [work = std::move(work)](bool) {
      work();
      return true;
    });
  }

  // These kernels have all been loaded, as by kernels::LoadAll.
  template <typename Task>
  absl::Status LaunchKernel(std::span<const Task> tasks, StreamHandle stream) {
    Lock lock(world_->mutex);
    std::function<void()> work = Kernel(process_, tasks);
    if (std::exchange(process_.fail_next_kernel, false)) {
      work = [&fault = process_.fault] { fault = absl::InternalError("an illegal memory access"); };
    }
    lock.unlock();
    return Later(stream, std::move(work));
  }

  // Each import of an event has a handle of its own.
  EventHandle Keep(Shared event) {
    auto entry = std::make_unique<Shared>(std::move(event));
    EventHandle handle = entry.get();
    events_[handle] = std::move(entry);
    return handle;
  }
  absl::StatusOr<SharedEvent*> Find(EventHandle handle) {
    SK_RETURN_IF_ERROR(process_.fault);
    SharedEvent* const event = events_.at(handle)->get();
    if (event->destroyed) return Dead();
    return event;
  }

  const std::shared_ptr<World> world_;
  Process& process_;
  const DeviceInfo info_;
  std::map<EventHandle, std::unique_ptr<Shared>> events_;
  std::map<MemoryHandle, std::shared_ptr<void>> handles_;  // Each holds its memory's charge.
  std::map<const std::byte*, Allocation> inaccessible_;    // Mapped, and not yet opened.
};

}  // namespace

std::shared_ptr<CudaApi> World::Cuda(Process& process, int gpu) {
  return std::make_shared<FakeCuda>(shared_from_this(), process, gpu);
}

}  // namespace shardkeep::fake
