#include "worker/peer_group.h"

#include "common/status.h"

namespace shardkeep {

absl::Status PeerGroup::Blame(int member, absl::string_view what,
                              const absl::Status& status) const {
  if (status.ok()) return status;
  return Aborted("rank ", ranks[member], "'s worker at ", addresses[member], " did not ", what,
                 " (", status.message(), "). Look at its host and its log.");
}

}  // namespace shardkeep
