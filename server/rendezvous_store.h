#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

// What the members of one generation publish so that they can connect: addresses and NCCL ids.
class RendezvousStore {
 public:
  absl::Status Put(const std::string& key, const std::string& value);
  // DEADLINE_EXCEEDED while nobody has published it.
  absl::StatusOr<std::string> Get(const std::string& key) const;

 private:
  std::map<std::string, std::string> values_;
  size_t bytes_ = 0;
};

}  // namespace shardkeep
