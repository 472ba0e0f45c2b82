// Settles, on a real GPU, what CUDA's and NCCL's documents leave open. Shardkeep assumes the worse
// answer to each, so these are findings and not tests.
#include <iostream>

#include "common/base/clock.h"
#include "tests/support/platform.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kProbeTimeout = absl::Seconds(8);

[[noreturn]] void ExitWith(absl::string_view finding) {
  if (!finding.empty()) std::cout << "finding: " << finding << std::endl;
  std::_Exit(0);  // This skips the clean-up, since a stream may be stuck.
}

void WaitOnADeadProcess(Member& member) {
  Device& device = *member.device;
  const std::unique_ptr<Stream> stream = device.NewStream();
  // As in training, the owner of the fence is the one that records it and dies.
  const auto fences = Must(member.self == 0 ? device.NewFences(1, /*exported=*/true)
                                            : device.ImportFences(Must(member.Get("fences"))));
  if (member.self == 0) {
    stream->Idle(3 * kProbeTimeout);
    fences->Record(0, *stream);
    member.Put("fences", Must(fences->Export())).IgnoreError();
    member.Barrier();
    ExitWith("");
  }
  fences->Wait(0, *stream);
  const std::shared_ptr<Event> after = stream->Record();
  member.Barrier();
  const Deadline deadline(kProbeTimeout);
  for (Backoff backoff; !after->Reached() && !deadline.passed();) backoff.Pause();
  ExitWith(absl::StrCat("a stream that waits on a dead process's event ",
                        deadline.passed() ? "hangs" : "goes on", "; the GPU says ",
                        device.Poll().ToString()));
}

void NeighbourOfAnAbort(Member& member) {
  const auto communicator = std::move(member.Connect(1, kProbeTimeout)[0]);
  Workbench bench(*member.device);
  const std::span<double> values(member.arena->as<double>(), 400'000);
  communicator->AllReduce(values, bench.stream());  // NCCL makes its connections now.
  bench.Write(std::vector(values.size(), 1.0), values.data());
  bench.stream().Drain();
  member.Barrier();
  // The last member comes late, so that the first aborts in the middle of the collective.
  if (member.self == 2) member.Barrier();
  communicator->AllReduce(values, bench.stream());
  if (member.self == 0) {
    communicator->Abort();
    bench.stream().Drain();
  }
  if (member.self != 2) member.Barrier();
  const bool right = bench.Read(values) == std::vector(values.size(), 3.0);
  const absl::Status status = communicator->Poll();
  member.Barrier();
  ExitWith(member.self == 0
               ? ""
               : absl::StrCat("a neighbour of an abort gets ", right ? "right" : "wrong",
                              " sums, and ", status.ToString()));
}

void RanksOnOneGpu(Member& member) {
  const auto communicator = std::move(member.Connect()[0]);
  Workbench bench(*member.device);
  const std::span<double> value = bench.Write(std::vector{1.0}, member.arena->as<double>());
  communicator->AllReduce(value, bench.stream());
  const double sum = bench.Read(value)[0];
  member.Barrier();
  ExitWith(member.self != 0 ? ""
                            : absl::StrCat("two ranks on one GPU sum 1 and 1 to ", sum, "; MPS is ",
                                           member.device->info().shareable ? "on" : "off"));
}

}  // namespace
}  // namespace shardkeep

int main() {
  using namespace shardkeep;  // NOLINT(google-build-using-namespace)
  RunOn(RealGpuPlatform(), 2, RanksOnOneGpu);
  RunOn(RealGpuPlatform(), 3, NeighbourOfAnAbort);
  RunOn(RealGpuPlatform(), 2, WaitOnADeadProcess);
  return testing::Test::HasFailure() ? 1 : 0;
}
