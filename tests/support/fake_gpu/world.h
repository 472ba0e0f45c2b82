// A strict imitation of CUDA and NCCL on the host. It does the worst that they are allowed to, and
// fails the test at any call that breaks their rules. A run on it is no evidence about a real GPU.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "tests/support/draw.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/device/cuda/cuda_api.h"

namespace shardkeep::fake {

// What fresh memory holds, and what a broken collective leaves: NaN in every type.
inline constexpr std::byte kPoison{0xFF};

struct Process;

struct Queue {
  // Returns whether it has finished. If `urgent`, it should first bring on what it waits for.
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

struct Process {
  // Whether the bytes lie within one allocation that is still there.
  bool Holds(const void* data, size_t bytes) const;

  std::map<const std::byte*, size_t> memory;
  std::map<StreamHandle, std::shared_ptr<Queue>> streams;
  bool dead = false;
  bool fail_next_all_gather = false;
};

enum class Timing {
  kRandom,  // Streams go on by themselves, with seeded delays.
  kLate,    // Work runs only once an event that is polled depends on it.
};

// All processes and GPUs of a test. Everything in it is guarded by `mutex`.
class World : public std::enable_shared_from_this<World> {
 public:
  World(Timing timing, int seed);

  Process& NewProcess();
  std::shared_ptr<CudaApi> Cuda(Process& process, int gpu);
  std::shared_ptr<NcclApi> Nccl(Process& process);

  // These three need the lock.
  Mark Enqueue(Process& process, StreamHandle stream, Queue::Operation operation);
  bool Reach(const Mark& mark, bool urgent);
  bool Poll(const Mark& mark) { return Reach(mark, timing_ == Timing::kLate && draw.OneIn(2)); }

  std::mutex mutex;
  Draw draw;
  // What processes find each other's events and cliques by.
  std::map<std::string, std::shared_ptr<void>> names;

 private:
  bool Step(Queue& queue, bool urgent);
  void RunByChance(const std::stop_token& stop);

  const Timing timing_;
  std::deque<Process> processes_;
  std::jthread runner_;
};

// Fails the test unless `kept`, and returns it.
bool Require(bool kept, absl::string_view rule);

}  // namespace shardkeep::fake
