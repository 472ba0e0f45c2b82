#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/sharding/manifest.h"
#include "shardkeep/v1/model.pb.h"

namespace shardkeep {

// Lets equal offers share one spec. A large group would otherwise have its manifest checked, held
// and compared once for every member.
class SpecCache {
 public:
  // Fails unless the spec is valid.
  absl::StatusOr<std::shared_ptr<const ModelSpec>> Get(const v1::ModelSpec& offered);

 private:
  std::map<std::string, std::weak_ptr<const ModelSpec>> specs_;  // By serialized spec.
};

}  // namespace shardkeep
