#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

// Small values that the members of a group publish in order to find each other.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual absl::Status Put(const std::string& key, const std::string& value) = 0;
  // Waits, with a deadline, until some member has put the key.
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;
};

}  // namespace shardkeep
