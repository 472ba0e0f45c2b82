#pragma once

#include <memory>

#include "client/types.h"
#include "common/net/worker_channel.h"

namespace shardkeep {

// Opens a gRPC channel to the worker daemon that `options` name, waiting for it if it is starting.
absl::StatusOr<std::shared_ptr<WorkerChannel>> ConnectToDaemon(const SessionOptions& options);

// Fails with CANCELLED if the trainer wants its wait to end.
absl::Status CheckInterrupt(const SessionOptions& options);

}  // namespace shardkeep
