#pragma once

#include "client/cli/target.h"

namespace shardkeep {

struct TopOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  double interval = 2;
  int count = 0;
};

absl::Status ShowTop(const TopOptions& options);

}  // namespace shardkeep
