#pragma once

#include <string>

#include "common/defaults.h"
#include "common/flags.h"

namespace shardkeep {

struct DrainOptions {
  void AddTo(Flags& flags);

  std::string coordinator = kDefaultCoordinator;
  std::string job;
  int rank = -1;
  std::string host;
  double timeout = kDefaultTimeoutSeconds;
};

// `shardkeep drain`. Returns the exit code.
int Drain(const DrainOptions& options);

}  // namespace shardkeep
