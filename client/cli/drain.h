#pragma once

#include <string>

#include "client/cli/target.h"

namespace shardkeep {

struct DrainOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  int rank = -1;
  std::string host;
  double timeout = kDefaultTimeoutSeconds;
};

absl::Status Drain(const DrainOptions& options);

}  // namespace shardkeep
