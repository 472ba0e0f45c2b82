#pragma once

#include <map>
#include <memory>
#include <vector>

#include "client/internal/reshard_channel.h"

namespace shardkeep {

// Implements Session::Reshard, with one ReshardChannel for each set of ranks. Not thread-safe.
class Resharder {
 public:
  absl::Status Run(const std::shared_ptr<Connection>& connection, const Resharding& resharding,
                   const void* source, void* target, void* stream);

 private:
  std::map<std::vector<int>, std::unique_ptr<ReshardChannel>> channels_;
};

}  // namespace shardkeep
