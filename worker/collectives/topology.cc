#include "worker/collectives/topology.h"

#include "worker/collectives/gloo_link.h"
#include "worker/collectives/host_communicator.h"
#include "worker/collectives/nccl/nccl_communicator.h"
#include "worker/collectives/shm_link.h"

namespace shardkeep {

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> Connect(const Topology& topology,
                                                                   int count) {
  if (topology.nccl) return ConnectNccl(topology, count);
  std::vector<int> ranks;
  ranks.reserve(topology.members.size());
  for (const Topology::Member& member : topology.members) ranks.push_back(member.rank);

  std::vector<std::unique_ptr<Communicator>> communicators;
  PeerArenas peer_arenas(ranks.size());
  for (int index = 0; index < count; ++index) {
    Links links(ranks.size());
    SK_RETURN_IF_ERROR(ConnectShm(topology, absl::StrCat("shm/", index), peer_arenas, links));
    if (topology.uses_gloo) {
      SK_RETURN_IF_ERROR(ConnectGloo(topology, absl::StrCat("gloo/", index), links));
    }
    communicators.push_back(
        std::make_unique<HostCommunicator>(topology.self, ranks, std::move(links)));
  }
  return communicators;
}

}  // namespace shardkeep
