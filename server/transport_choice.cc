#include "server/transport_choice.h"

#include <algorithm>

#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

absl::StatusOr<v1::Transport> ChooseTransport(const v1::Job& job, const std::vector<int>& ranks) {
  const auto all = [&](auto predicate) {
    return std::ranges::all_of(ranks,
                               [&](int rank) { return predicate(job.members(rank).worker()); });
  };
  if (all([](const v1::WorkerInfo& worker) { return Allows(worker, v1::TRANSPORT_NCCL); })) {
    return v1::TRANSPORT_NCCL;
  }
  if (all([&](const v1::WorkerInfo& worker) {
        return Allows(worker, v1::TRANSPORT_SHM) &&
               worker.host_id() == job.members(ranks.front()).worker().host_id();
      })) {
    return v1::TRANSPORT_SHM;
  }
  for (const int rank : ranks) {
    if (!Allows(job.members(rank).worker(), v1::TRANSPORT_GLOO)) {
      return Refused("rank ", rank, " may only use shared memory, but not all of ",
                     NameRanks(ranks), " can share it. Start every worker with --transport auto.");
    }
  }
  return v1::TRANSPORT_GLOO;
}

}  // namespace shardkeep
