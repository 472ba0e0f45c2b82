#include "tests/rig/gpu.h"

#include <cstdlib>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "common/base/clock.h"
#include "tests/support/fake_gpu/world.h"

namespace shardkeep::rig::gpu {
namespace {

constexpr absl::Duration kLongestWait = absl::Seconds(60);

std::shared_ptr<fake::World> MakeWorld() {
  const char* text = std::getenv("RIG_SEED");
  int seed = 0;
  const bool seeded = text != nullptr && absl::SimpleAtoi(text, &seed);
  return std::make_shared<fake::World>(seeded ? fake::Timing::kRandom : fake::Timing::kLate, seed);
}

struct Machine {
  const std::shared_ptr<fake::World> world = MakeWorld();
  fake::Process& process = world->NewProcess();
  const std::shared_ptr<CudaApi> cuda = world->Cuda(process, 0);
  // The world's lock guards these two.
  bool holding = false;
  std::string kernel_error;
};

// It is never destroyed, since Python frees tensors until the process ends.
Machine& TheMachine() {
  static auto* const machine = new Machine;
  return *machine;
}

void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

void CheckNotPaused() {
  const std::lock_guard lock(TheMachine().world->mutex);
  if (TheMachine().world->paused)
    throw std::runtime_error("the host waits for the rig, which is paused.");
}

void ThrowKernelError() {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.world->mutex);
  if (machine.kernel_error.empty()) return;
  throw std::runtime_error(std::exchange(machine.kernel_error, {}));
}

void RunAheadLocked(Stream stream) {
  Machine& machine = TheMachine();
  const fake::Mark end = machine.world->Enqueue(machine.process, stream, [](bool) { return true; });
  machine.world->Reach(end, /*urgent=*/true);
}

}  // namespace

std::byte* Malloc(int64_t bytes) {
  return TheMachine().world->Malloc(TheMachine().process, 0, bytes).value_or(nullptr);
}

void Free(std::byte* memory) { TheMachine().world->Free(TheMachine().process, memory); }

Stream NewStream() { return Check(TheMachine().cuda->StreamCreate()); }

void Launch(Stream stream, const std::string& kernel, std::function<void()> work) {
  Machine& machine = TheMachine();
  machine.world->Launch(machine.process, stream, kernel, [&machine, kernel, run = std::move(work)] {
    try {
      run();
    } catch (const std::exception& error) {
      if (!machine.kernel_error.empty()) return;
      machine.kernel_error = absl::StrCat("the kernel ", kernel, " has failed: ", error.what());
    }
  });
}

std::byte* Resolve(const void* memory, size_t bytes) {
  std::byte* alias = TheMachine().process.Resolve(memory, bytes);
  if (alias == nullptr) throw std::runtime_error("its memory has been given back to the GPU.");
  return alias;
}

Event Record(Stream stream) {
  Event event(Check(TheMachine().cuda->EventCreate(EventKind::kPlain)),
              [](EventHandle handle) { TheMachine().cuda->EventDestroy(handle).IgnoreError(); });
  Check(TheMachine().cuda->EventRecord(event.get(), stream));
  return event;
}

void Wait(Stream stream, const Event& event) {
  Check(TheMachine().cuda->StreamWaitEvent(stream, event.get()));
}

bool Query(const Event& event) { return Check(TheMachine().cuda->EventQuery(event.get())); }

void Await(const Event& event) {
  CheckNotPaused();
  const Deadline deadline(kLongestWait);
  for (const Backoff backoff; !Query(event); backoff.Pause()) {
    if (deadline.passed()) throw std::runtime_error("a stream of the rig hangs.");
  }
  ThrowKernelError();
}

void Synchronize() {
  CheckNotPaused();
  TheMachine().world->Synchronize(TheMachine().process);
  ThrowKernelError();
}

void RigSetCapacity(int64_t bytes) { TheMachine().world->SetCapacity(bytes); }

int64_t RigFreeBytes() { return TheMachine().cuda->MemGetFree().value_or(0); }

void RigPauseAtUpdate() {
  const std::lock_guard lock(TheMachine().world->mutex);
  TheMachine().process.pause_at_next_update = true;
}

void RigResume(Stream first) {
  const std::lock_guard lock(TheMachine().world->mutex);
  TheMachine().process.pause_at_next_update = TheMachine().world->paused = false;
  RunAheadLocked(first);
}

void RigHold(Stream stream) {
  Machine& machine = TheMachine();
  const std::lock_guard lock(machine.world->mutex);
  machine.holding = true;
  machine.world->Enqueue(machine.process, stream, [&machine](bool) { return !machine.holding; });
}

void RigRelease() {
  const std::lock_guard lock(TheMachine().world->mutex);
  TheMachine().holding = false;
}

void RigRunAhead(Stream stream) {
  const std::lock_guard lock(TheMachine().world->mutex);
  RunAheadLocked(stream);
}

void RigFailNextAllGather() {
  const std::lock_guard lock(TheMachine().world->mutex);
  TheMachine().process.fail_next_all_gather = true;
}

}  // namespace shardkeep::rig::gpu

// These names are qualified so that they stop compiling if the functions that they replace change.

absl::StatusOr<std::shared_ptr<shardkeep::CudaApi>> shardkeep::OpenGpu(
    int /*local_rank*/, const std::string& /*uuid*/) {
  return rig::gpu::TheMachine().cuda;
}

absl::StatusOr<std::shared_ptr<shardkeep::NcclApi>> shardkeep::LoadNccl() {
  return rig::gpu::TheMachine().world->Nccl(rig::gpu::TheMachine().process);
}
