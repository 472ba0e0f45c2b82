#include "server/rendezvous_store.h"

#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {

absl::Status RendezvousStore::Put(const std::string& key, const std::string& value) {
  bytes_ += key.size() + value.size();
  if (bytes_ > kMaxRendezvousBytes) {
    return Exhausted("a model's rendezvous holds at most ", kMaxRendezvousBytes,
                     " bytes. Use a smaller group or fewer broadcast groups.");
  }
  values_[key] = value;
  return absl::OkStatus();
}

absl::StatusOr<std::string> RendezvousStore::Get(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return TimedOut("waiting for a peer to publish \"", key, "\".");
  return found->second;
}

}  // namespace shardkeep
