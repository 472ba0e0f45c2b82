#pragma once

#include <functional>

#include "shardkeep/v1/worker.pb.h"
#include "worker/device/device.h"
#include "worker/membership.h"
#include "worker/options.h"
#include "worker/pools.h"
#include "worker/telemetry.h"

namespace shardkeep {

// What the models of one worker share. It outlives them all.
struct Surroundings {
  const WorkerOptions& options;
  Device& device;
  Membership& membership;
  Telemetry& telemetry;
  Pools& pools;
};

// Sends a message about one model to its trainer, or nowhere if that has gone. Thread-safe.
using Reply = std::function<void(v1::WorkerMessage)>;

}  // namespace shardkeep
