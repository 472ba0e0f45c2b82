// A process with work on a GPU, which mps_probe.py controls. Usage: mps_client DEVICE
//
// It prints a line once it has opened the device, and another for each command on its input. The
// line is "ok", or else the error.
#include <iostream>

#include "client/cli/mps.h"
#include "common/status.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

absl::Status Compute(Device& device, Workbench& bench) {
  bench.stream().Drain();
  SK_RETURN_IF_ERROR(device.Poll());
  const std::span<float> values = bench.Upload(std::vector(1024, 1.0F));
  bench.stream().Accumulate({{values.data(), std::ssize(values), 2}});
  const bool right = bench.Read(values) == std::vector(values.size(), 2.0F);
  SK_RETURN_IF_ERROR(device.Poll());
  return right ? absl::OkStatus() : absl::DataLossError("a wrong result, and no error");
}

absl::Status RunCommand(const std::string& command, int argument, Device& device,
                        Workbench& bench) {
  if (command == "compute") return Compute(device, bench);
  if (command == "terminate") {  // Ends another process's work, as the launcher does.
    SK_ASSIGN_OR_RETURN(const int count, TerminateMpsClients({argument}));
    return count > 0 ? absl::OkStatus() : Refused("MPS does not list process ", argument);
  }
  if (command == "spin") {  // Keeps the GPU busy for so many seconds, and returns.
    bench.stream().Idle(absl::Seconds(argument));
  } else if (command == "fault") {
    bench.stream().Accumulate({{nullptr, 1024, 2}});
    bench.stream().Drain();
  } else {
    return Invalid("the command ", command, " is unknown. Use compute, terminate, spin or fault.");
  }
  return device.Poll();
}

void Answer(const absl::Status& status) {
  std::cout << (status.ok() ? "ok" : status.message()) << std::endl;
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  using namespace shardkeep;  // NOLINT(google-build-using-namespace)
  const auto device = OpenDevice(argc > 1 ? argv[1] : "", 0);
  if (!device.ok()) {
    Answer(device.status());
    return 1;
  }
  Workbench bench(**device);
  Answer(Compute(**device, bench));
  std::string command;
  for (int argument = 0; std::cin >> command >> argument;) {
    Answer(RunCommand(command, argument, **device, bench));
  }
}
