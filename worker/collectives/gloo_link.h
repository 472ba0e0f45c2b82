// Links between hosts, on Gloo's TCP transport.
#pragma once

#include <string>

#include "worker/collectives/link.h"
#include "worker/collectives/topology.h"

namespace shardkeep {

// Fills in the links to the members that do not share memory with this one. Both ends of each
// have proved the job's token.
absl::Status ConnectGloo(const Topology& topology, const std::string& key, Links& links);

}  // namespace shardkeep
