#pragma once

#include <string>

#include "common/defaults.h"
#include "common/flags.h"

namespace shardkeep {

struct StatusOptions {
  void AddTo(Flags& flags);

  std::string coordinator = kDefaultCoordinator;
  std::string job;
  bool json = false;
};

// `shardkeep status`. Returns the exit code.
int ShowStatus(const StatusOptions& options);

}  // namespace shardkeep
