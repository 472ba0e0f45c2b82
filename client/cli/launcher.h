#pragma once

#include "client/cli/run_options.h"

namespace shardkeep {

// `shardkeep run`. Returns the exit code: that of the trainer whose failure came first.
int Launch(const RunOptions& options);

}  // namespace shardkeep
