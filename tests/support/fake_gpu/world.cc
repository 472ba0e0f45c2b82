#include "tests/support/fake_gpu/world.h"

#include <sys/mman.h>

#include <algorithm>
#include <iostream>

#include "absl/time/clock.h"
#include "common/base/clock.h"

namespace shardkeep::fake {
namespace {

std::function<void(const std::string&)>& Complainant() {
  static std::function<void(const std::string&)> complain = [](const std::string& complaint) {
    std::cerr << complaint << std::endl;
    std::abort();
  };
  return complain;
}

void PauseUnlocked(World::Lock& lock) {
  lock.unlock();
  absl::SleepFor(absl::Microseconds(20));
  lock.lock();
}

}  // namespace

bool Require(bool kept, absl::string_view rule) {
  if (!kept) Complainant()(absl::StrCat("a rule of CUDA or NCCL is broken: ", rule));
  return kept;
}

void OnBrokenRule(std::function<void(const std::string&)> complain) {
  Complainant() = std::move(complain);
}

std::byte* Process::Resolve(const void* data, size_t bytes) const {
  const auto* begin = static_cast<const std::byte*>(data);
  auto found = memory.upper_bound(begin);
  if (found == memory.begin()) return nullptr;
  const auto& [start, allocation] = *--found;
  return begin + bytes <= start + allocation.bytes ? allocation.alias + (begin - start) : nullptr;
}

World::World(Timing timing, int seed) : draw(seed), timing_(timing) {
  if (timing == Timing::kRandom) runner_ = std::jthread(std::bind_front(&World::RunByChance, this));
}

Process& World::NewProcess() {
  const Lock lock(mutex);
  Process& process = processes_.emplace_back();
  process.streams[nullptr] = std::make_shared<Queue>(Queue{&process});
  return process;
}

void World::SetCapacity(int64_t bytes) {
  const Lock lock(mutex);
  capacity_ = bytes;
}

int64_t World::PeakBytes(int gpu) {
  const Lock lock(mutex);
  return peak_[gpu];
}

int64_t World::UsedBytes(int gpu) {
  const Lock lock(mutex);
  return used_[gpu];
}

void World::SetPaused(bool stands_still) {
  const Lock lock(mutex);
  paused = stands_still;
}

absl::StatusOr<std::byte*> World::Malloc(Process& process, int gpu, int64_t bytes) {
  const Lock lock(mutex);
  return Allocate(process, gpu, bytes);
}

void World::Free(Process& process, std::byte* memory) {
  Lock lock(mutex);
  AwaitDevice(process, lock, "cudaFree");
  Require(process.memory.erase(memory) == 1, "memory is freed once");
}

void World::Launch(Process& process, StreamHandle stream, const std::string& kernel,
                   std::function<void()> work) {
  Lock lock(mutex);
  Load(process, kernel, lock);
  AwaitTurn(process, lock);
  Enqueue(process, stream, [work = std::move(work)](bool) {
    work();
    return true;
  });
}

void World::Synchronize(Process& process) {
  Lock lock(mutex);
  AwaitDevice(process, lock, "cudaDeviceSynchronize");
}

absl::StatusOr<std::shared_ptr<void>> World::Charge(int gpu, int64_t bytes) {
  if (bytes > FreeBytes(gpu)) return Exhausted("out of memory");
  peak_[gpu] = std::max(peak_[gpu], used_[gpu] += bytes);
  return std::shared_ptr<void>(this, [this, gpu, bytes](void*) { used_[gpu] -= bytes; });
}

std::byte* World::Map(Process& process, std::byte* alias, int64_t bytes,
                      std::shared_ptr<void> owner) {
  void* const address = mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto unmap = [bytes, owner = std::move(owner)](void* mapped) { munmap(mapped, bytes + 1); };
  process.memory[static_cast<std::byte*>(address)] = {
      static_cast<size_t>(bytes), alias, {address, unmap}};
  return static_cast<std::byte*>(address);
}

absl::StatusOr<std::byte*> World::Allocate(Process& process, int gpu, int64_t bytes) {
  SK_ASSIGN_OR_RETURN(auto charge, Charge(gpu, bytes));
  static constexpr std::align_val_t kAlignment{256};
  auto* const alias = static_cast<std::byte*>(operator new(bytes, kAlignment));
  std::fill_n(alias, bytes, kPoison);
  return Map(process, alias, bytes,
             {alias, [charge](void* held) { operator delete(held, kAlignment); }});
}

Mark World::Enqueue(Process& process, StreamHandle stream, Queue::Operation operation) {
  if (!Require(process.streams.contains(stream), "a stream must be of this process")) return {};
  const std::shared_ptr<Queue>& queue = process.streams[stream];
  Require(!queue->awaits_nccl, "a stream takes no work while an NCCL call on it is in progress");
  queue->operations.push_back(std::move(operation));
  return {queue, queue->done + queue->operations.size()};
}

bool World::Reach(const Mark& mark, bool urgent) {
  while (urgent && !mark.reached() && Step(*mark.queue, true)) {
  }
  return mark.reached();
}

void World::AwaitDevice(Process& process, Lock& lock, absl::string_view call) {
  std::vector<Mark> marks;
  marks.reserve(process.streams.size());
  for (const auto& [handle, queue] : process.streams) {
    marks.push_back({queue, queue->done + queue->operations.size()});
  }
  ++process.synchronizing;
  for (const Deadline deadline(deadlock_timeout);; PauseUnlocked(lock)) {
    std::erase_if(marks, [&](const Mark& mark) { return Reach(mark, /*urgent=*/true); });
    if (marks.empty() || !process.fault.ok()) break;
    if (!Require(!deadline.passed(),
                 absl::StrCat(call, " waits for the whole GPU, which is in a ", "deadlock"))) {
      break;
    }
  }
  --process.synchronizing;
}

void World::AwaitTurn(const Process& process, Lock& lock) {
  while (process.synchronizing > 0) PauseUnlocked(lock);
}

void World::Load(Process& process, const std::string& kernel, Lock& lock) {
  if (process.kernels.insert(kernel).second) {
    AwaitDevice(process, lock, absl::StrCat("the first launch of ", kernel));
  }
}

bool World::Step(Queue& queue, bool urgent) {
  const Process& process = *queue.process;
  if (paused || queue.visiting || process.dead || !process.fault.ok() || queue.operations.empty()) {
    return false;
  }
  queue.visiting = true;
  const bool finished = queue.operations.front()(urgent);
  queue.visiting = false;
  if (!finished) return false;
  queue.operations.pop_front();
  ++queue.done;
  return true;
}

void World::RunByChance(const std::stop_token& stop) {
  for (; !stop.stop_requested(); absl::SleepFor(absl::Microseconds(20))) {
    const Lock lock(mutex);
    for (Process& process : processes_) {
      for (const auto& [handle, queue] : process.streams) {
        while (!queue->operations.empty() && !draw.OneIn(3) && Step(*queue, false)) {
        }
      }
    }
  }
}

}  // namespace shardkeep::fake
