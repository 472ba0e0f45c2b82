// A strict imitation of CUDA and NCCL on the host. It does the worst that they are allowed to, and
// complains of any call that breaks their rules. A run on it is no evidence about a real GPU.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "common/device/cuda/cuda_api.h"
#include "tests/support/draw.h"
#include "worker/collectives/nccl/nccl_api.h"

namespace shardkeep::fake {

// What fresh memory holds, and what a broken collective leaves: NaN in every type.
inline constexpr std::byte kPoison{0xFF};

struct Process;

struct Queue {
  // Returns whether it has finished. If `urgent`, it should first run the work that it waits for.
  using Operation = std::function<bool(bool urgent)>;

  Process* process = nullptr;
  std::deque<Operation> operations;
  uint64_t done = 0;
  bool visiting = false;
  bool awaits_nccl = false;  // An NCCL call for this stream is still in progress.
};

// A point in a stream. The empty one has been reached.
struct Mark {
  bool reached() const { return !queue || queue->done >= count; }

  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

// Memory that a process has. The addresses of a GPU's fault when the host touches them, and its
// bytes are at `alias`. Pinned memory is its own alias.
struct Allocation {
  size_t bytes;
  std::byte* alias;
  std::shared_ptr<void> owner;  // Destroying it frees the memory.
};

struct Process {
  // Where the host finds these bytes, or null unless they lie within one allocation.
  std::byte* Resolve(const void* data, size_t bytes) const;
  bool Holds(const void* data, size_t bytes) const {
    return bytes == 0 || Resolve(data, bytes) != nullptr;
  }

  std::map<const std::byte*, Allocation> memory;
  std::map<StreamHandle, std::shared_ptr<Queue>> streams;
  std::set<std::string> kernels;  // The kernels that have been loaded.
  // How many threads wait for the whole GPU. They hold a lock that launches need.
  int synchronizing = 0;
  absl::Status fault;  // Once it is set, all calls fail.

  // Tests set these to inject faults. A dead process's streams stand still.
  bool dead = false;
  bool fail_next_all_gather = false;
  bool fail_next_kernel = false;
  bool imports_nothing = false;       // As if its peers were on other hosts.
  bool pause_at_next_update = false;  // Pauses the world when that is launched.

  // What tests count.
  int64_t collectives = 0;  // A group of calls counts as one.
  int64_t connections = 0;  // Those that a send or a receive has had to make.
  int64_t events_made = 0;
  int64_t pinned_bytes = 0;
  std::map<int, int64_t> bytes_sent;  // By the receiver's rank.
};

enum class Timing {
  kRandom,  // Streams go on by themselves, with seeded delays.
  kLate,    // Work runs only once an event that is polled depends on it.
};

// All processes and GPUs of a test. Everything in it is guarded by `mutex`.
class World : public std::enable_shared_from_this<World> {
 public:
  using Lock = std::unique_lock<std::mutex>;

  World(Timing timing, int seed);

  Process& NewProcess();
  std::shared_ptr<CudaApi> Cuda(Process& process, int gpu);
  std::shared_ptr<NcclApi> Nccl(Process& process);

  // ---- For tests. These take the lock.

  // The memory of each GPU, which all its processes share.
  void SetCapacity(int64_t bytes);
  int64_t PeakBytes(int gpu);
  int64_t UsedBytes(int gpu);
  void SetPaused(bool stands_still);

  // ---- For a framework. These take the lock.

  absl::StatusOr<std::byte*> Malloc(Process& process, int gpu, int64_t bytes);
  // It waits for the whole GPU, and so does the first launch of each kernel.
  void Free(Process& process, std::byte* memory);
  // `work` runs later, under the lock.
  void Launch(Process& process, StreamHandle stream, const std::string& kernel,
              std::function<void()> work);
  void Synchronize(Process& process);

  // ---- For the fake APIs. These need the lock, and those that are given it may release it to
  // wait.

  Timing timing() const { return timing_; }
  int64_t FreeBytes(int gpu) { return capacity_ - used_[gpu]; }
  // Takes up a GPU's memory for as long as the result lives.
  absl::StatusOr<std::shared_ptr<void>> Charge(int gpu, int64_t bytes);
  // Gives the process the addresses of a GPU for the bytes at `alias`.
  std::byte* Map(Process& process, std::byte* alias, int64_t bytes, std::shared_ptr<void> owner);
  absl::StatusOr<std::byte*> Allocate(Process& process, int gpu, int64_t bytes);

  Mark Enqueue(Process& process, StreamHandle stream, Queue::Operation operation);
  bool Reach(const Mark& mark, bool urgent);
  bool Poll(const Mark& mark) { return Reach(mark, timing_ == Timing::kLate && draw.OneIn(2)); }
  // Waits for all work that the process has launched. Meanwhile its other threads launch nothing.
  void AwaitDevice(Process& process, Lock& lock, absl::string_view call);
  void AwaitTurn(const Process& process, Lock& lock);
  void Load(Process& process, const std::string& kernel, Lock& lock);

  std::mutex mutex;
  Draw draw;
  bool paused = false;  // All streams stand still.
  // A wait for the whole GPU that takes longer counts as a deadlock.
  absl::Duration deadlock_timeout = absl::Seconds(40);
  // Processes find each other's events and cliques through these.
  std::map<std::string, std::shared_ptr<void>> names;
  std::map<uint64_t, std::weak_ptr<void>> exported;  // Charges for shared memory, by inode.

 private:
  bool Step(Queue& queue, bool urgent);
  void RunByChance(const std::stop_token& stop);

  const Timing timing_;
  int64_t capacity_ = int64_t{1} << 32;
  std::map<int, int64_t> used_;
  std::map<int, int64_t> peak_;
  std::deque<Process> processes_;
  std::jthread runner_;
};

// Complains unless `kept`, and returns it. By default that ends the process.
bool Require(bool kept, absl::string_view rule);
void OnBrokenRule(std::function<void(const std::string& complaint)> complain);

}  // namespace shardkeep::fake
