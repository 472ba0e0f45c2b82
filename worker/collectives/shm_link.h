// Links within a host. A member maps its peers' arenas and reads what they offer in place, so the
// link itself copies nothing; only offsets cross the socket between them.
#pragma once

#include <string>

#include "worker/collectives/link.h"
#include "worker/collectives/neighbours.h"

namespace shardkeep {

// Fills in the links to the members that share memory with this one. The links of several
// communicators share the mappings in `arenas`.
absl::Status ConnectShm(const Topology& topology, const std::string& key, PeerArenas& arenas,
                        Links& links);

}  // namespace shardkeep
