#include "worker/peers/peer_group.h"

#include "common/status.h"

namespace shardkeep {

PeerGroup PeerGroup::Only(const std::vector<int>& members) const {
  std::vector<int> places(ranks.size());
  for (int place = 0; place < std::ssize(members); ++place) places[members[place]] = place;
  PeerGroup some{job, model, generation, {}, {}, {}, places[self], timeout, credentials};
  for (const int member : members) {
    some.ranks.push_back(ranks[member]);
    some.addresses.push_back(addresses[member]);
    some.twins.push_back(twins[member] < 0 ? -1 : places[twins[member]]);
  }
  return some;
}

absl::Status PeerGroup::Explain(int member, absl::string_view what,
                                const absl::Status& status) const {
  if (status.ok()) return status;
  return Aborted("rank ", ranks[member], "'s worker at ", addresses[member], " did not ", what,
                 " (", status.message(), "). Look at its host and its log.");
}

}  // namespace shardkeep
