#pragma once

#include <memory>

#include "client/types.h"
#include "common/net/worker_channel.h"

namespace shardkeep {

// Finds the worker daemon that `options` name, and waits for it if it is still starting.
absl::StatusOr<std::shared_ptr<WorkerChannel>> CallDaemon(const SessionOptions& options);

// Fails with CANCELLED if the trainer wants its wait to end.
absl::Status CheckInterrupt(const SessionOptions& options);

}  // namespace shardkeep
