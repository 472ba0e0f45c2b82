// Collectives between GPUs. NCCL orders its sums by the topology, so their bits may differ from one
// run to the next, though never between the members of one.
#pragma once

#include "worker/collectives/topology.h"

namespace shardkeep {

// `topology` must have a CudaDevice and NCCL. Aborting one communicator aborts them all, and
// the sibling's too.
absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> ConnectNccl(const Topology& topology,
                                                                       int count);

}  // namespace shardkeep
