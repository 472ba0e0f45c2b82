// Talks to NVIDIA's Multi-Process Service, under which several processes share a GPU.
#pragma once

#include <sys/types.h>

#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// A client of MPS that dies with work on the GPU leaves all other clients in an undefined state.
// This has MPS end the GPU work of those `processes` that are its clients, after which they can be
// killed safely. It returns how many there were, and takes at most a few seconds. Where MPS is off,
// it does nothing.
absl::StatusOr<int> TerminateMpsClients(const std::vector<pid_t>& processes);

}  // namespace shardkeep
