// The worker's two gRPC services. They only pass messages on.
#pragma once

#include <memory>

#include "worker/model_table.h"
#include "worker/surroundings.h"

namespace grpc {
class Service;
}

namespace shardkeep {

// shardkeep.v1.Worker, for one trainer at a time.
std::unique_ptr<grpc::Service> NewWorkerService(const Surroundings& surroundings,
                                                ModelTable& table);

// shardkeep.v1.Peer. The arguments must outlive it.
std::unique_ptr<grpc::Service> NewPeerService(const WorkerOptions& options,
                                              const Telemetry& telemetry, ModelTable& table,
                                              Pools& pools);

}  // namespace shardkeep
