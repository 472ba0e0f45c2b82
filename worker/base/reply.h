#pragma once

#include <functional>

#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// Sends a message to a trainer, or nowhere if that trainer has gone. Thread-safe.
using Reply = std::function<void(v1::WorkerMessage)>;

}  // namespace shardkeep
