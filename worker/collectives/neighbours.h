// Workers of one host hand each other their arenas.
#pragma once

#include <functional>
#include <string>

#include "worker/collectives/topology.h"

namespace shardkeep {

// One arena for each member. It is null for this member, and for any that is not mapped.
using PeerArenas = std::vector<std::shared_ptr<const Buffer>>;

// Connects to each member that shares memory with this one, and calls `greet` with its arena. All
// members call it together, with a key that is new.
absl::Status ConnectNeighbours(
    const Topology& topology, const std::string& key,
    const std::function<absl::Status(int member, LocalSocket, FileDescriptor arena)>& greet);

// Maps the arenas that this member's device can reach. Not every GPU reaches every other.
absl::StatusOr<PeerArenas> MapNeighbours(const Topology& topology);

}  // namespace shardkeep
