#include "common/sharding/worker_directory.h"

#include <unordered_map>

#include "common/base/limits.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// By rank. Null for a member without a worker.
using WorkerInfos = std::vector<const v1::WorkerInfo*>;

// Numbers names in the order in which they come.
class Numbering {
 public:
  int Of(std::string_view name) {
    return numbers_.try_emplace(name, numbers_.size()).first->second;
  }

 private:
  std::unordered_map<std::string_view, int> numbers_;
};

v1::Directory ListWorkers(const WorkerInfos& workers) {
  v1::Directory directory;
  Numbering hosts;
  Numbering domains;
  for (const v1::WorkerInfo* known : workers) {
    const v1::WorkerInfo& worker = known == nullptr ? v1::WorkerInfo::default_instance() : *known;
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

absl::Status EnterWorker(int rank, const v1::WorkerInfo& worker, WorkerInfos& workers) {
  SK_RETURN_IF_ERROR(CheckIndex("a rank", rank, kMaxMembers));
  workers.resize(std::max<size_t>(workers.size(), rank + 1));
  workers[rank] = &worker;
  return absl::OkStatus();
}

absl::Status CheckListed(const v1::Directory& directory, std::span<const int> ranks) {
  const int size = std::min({directory.peer_addresses_size(), directory.hosts_size(),
                             directory.failure_domains_size(), directory.transports_size()});
  const auto listed = [&](int rank) { return rank >= 0 && rank < size; };
  if (std::ranges::all_of(ranks, listed)) return absl::OkStatus();
  return absl::InternalError("the coordinator has not said where all the workers are.");
}

}  // namespace

v1::Directory DirectoryOf(const v1::Job& job) {
  WorkerInfos workers;
  for (const v1::Member& member : job.members()) {
    workers.push_back(HasWorker(member) ? &member.worker() : nullptr);
  }
  return ListWorkers(workers);
}

absl::StatusOr<v1::Directory> TakeDirectory(v1::OfferModelResponse& response,
                                            std::span<const int> group) {
  WorkerInfos workers;
  for (int place = 0; place < std::min<int64_t>(response.workers_size(), std::ssize(group));
       ++place) {
    SK_RETURN_IF_ERROR(EnterWorker(group[place], response.workers(place), workers));
  }
  v1::Directory directory =
      response.has_directory() ? std::move(*response.mutable_directory()) : ListWorkers(workers);
  SK_RETURN_IF_ERROR(CheckListed(directory, group));
  return directory;
}

absl::StatusOr<v1::Directory> TakeDirectory(v1::RecoverResponse& response) {
  std::vector<int> ranks = RanksOf(response.keeping().proposal());
  for (const v1::Layout::Holder& holder : response.keeping().layout().holders()) {
    if (holder.incarnation() != 0) ranks.push_back(holder.rank());
  }
  WorkerInfos workers;
  for (const auto& entry : response.workers()) {
    SK_RETURN_IF_ERROR(EnterWorker(entry.first, entry.second, workers));
  }
  v1::Directory directory =
      response.has_directory() ? std::move(*response.mutable_directory()) : ListWorkers(workers);
  SK_RETURN_IF_ERROR(CheckListed(directory, ranks));
  return directory;
}

bool Allows(const v1::Directory& directory, int rank, v1::Transport transport) {
  return (directory.transports(rank) >> transport & 1U) != 0;
}

}  // namespace shardkeep
