// Deals with NVIDIA's Multi-Process Service, under which several processes share a GPU.
#pragma once

#include <sys/types.h>

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/device/device.h"

namespace shardkeep {

// Whether `shardkeep run` embeds the workers in the trainers, or starts them as daemons.
struct Mode {
  bool embedded;
  absl::string_view reason;  // Explains the choice, if the user did not make it.
};

// `wanted` is the value of --mode.
inline Mode ChooseMode(absl::string_view wanted, const DeviceInfo& device) {
  if (wanted != "auto" || device.shareable) return {wanted == "embedded", ""};
  return {true,
          "the workers are embedded in the trainers, because the GPU does not run under MPS. Two "
          "processes would take turns on it, and nothing would overlap. Start MPS to use daemons."};
}

// A client of MPS that dies with work on the GPU leaves all other clients in an undefined state.
// This has MPS end the GPU work of those `processes` that are its clients, after which they can be
// killed safely. It returns how many there were, and takes at most a few seconds. Where MPS is off,
// it does nothing.
absl::StatusOr<int> TerminateMpsClients(const std::vector<pid_t>& processes);

}  // namespace shardkeep
