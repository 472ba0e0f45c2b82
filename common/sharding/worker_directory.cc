#include "common/sharding/worker_directory.h"

#include <unordered_map>

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

// Gives each distinct name a number, in the order of first appearance.
class Numbering {
 public:
  int Of(std::string_view name) {
    return numbers_.try_emplace(name, numbers_.size()).first->second;
  }

 private:
  std::unordered_map<std::string_view, int> numbers_;
};

absl::StatusOr<v1::Directory> TakeIfListed(v1::Directory& directory, std::span<const int> ranks) {
  const int size = std::min({directory.peer_addresses_size(), directory.hosts_size(),
                             directory.failure_domains_size(), directory.transports_size()});
  const auto listed = [&](int rank) { return rank >= 0 && rank < size; };
  if (std::ranges::all_of(ranks, listed)) return std::move(directory);
  return absl::InternalError("the coordinator has not said where all the workers are.");
}

}  // namespace

v1::Directory DirectoryOf(const v1::Job& job) {
  v1::Directory directory;
  Numbering hosts;
  Numbering domains;
  for (const v1::Member& member : job.members()) {
    const v1::WorkerInfo& worker =
        HasWorker(member) ? member.worker() : v1::WorkerInfo::default_instance();
    directory.add_peer_addresses(worker.peer_address());
    directory.add_hosts(hosts.Of(worker.host_id()));
    directory.add_failure_domains(domains.Of(worker.failure_domain()));
    uint32_t transports = 0;
    for (const int transport : worker.transports()) {
      if (v1::Transport_IsValid(transport)) transports |= 1U << transport;
    }
    directory.add_transports(transports);
  }
  return directory;
}

absl::StatusOr<v1::Directory> TakeDirectory(v1::OfferModelResponse& response,
                                            std::span<const int> group) {
  return TakeIfListed(*response.mutable_directory(), group);
}

absl::StatusOr<v1::Directory> TakeDirectory(v1::RecoverResponse& response) {
  std::vector<int> ranks = RanksOf(response.keeping().proposal());
  for (const v1::Layout::Holder& holder : response.keeping().layout().holders()) {
    if (holder.incarnation() != 0) ranks.push_back(holder.rank());
  }
  return TakeIfListed(*response.mutable_directory(), ranks);
}

bool Allows(const v1::Directory& directory, int rank, v1::Transport transport) {
  return (directory.transports(rank) >> transport & 1U) != 0;
}

}  // namespace shardkeep
