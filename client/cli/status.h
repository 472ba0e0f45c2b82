#pragma once

#include <string>

#include "client/cli/target.h"

namespace shardkeep {

struct StatusOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  bool json = false;
};

absl::Status ShowStatus(const StatusOptions& options);

// One that is on its way in or out is called that.
std::string StateOf(const v1::Member& member);

}  // namespace shardkeep
