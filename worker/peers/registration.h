#pragma once

#include "absl/status/statusor.h"
#include "common/device/device.h"
#include "shardkeep/v1/coordinator.pb.h"
#include "worker/base/options.h"

namespace shardkeep {

// Returns WorkerInfo.host_id for this process.
std::string HostId(const std::string& hostname);

// Returns a worker's registration with the coordinator, without the addresses of its servers.
absl::StatusOr<v1::RegisterRequest> DescribeWorker(const WorkerOptions& options,
                                                   const Device& device);

}  // namespace shardkeep
