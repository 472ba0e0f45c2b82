// The worker's two gRPC services. They only pass messages on.
#pragma once

#include <memory>

#include "worker/service/model_table.h"
#include "worker/service/trainer_session.h"

namespace grpc {
class Service;
}

namespace shardkeep {

// Returns the service shardkeep.v1.Worker, which serves one trainer at a time.
std::unique_ptr<grpc::Service> NewWorkerService(const WorkerOptions& options,
                                                const Membership& membership, ModelTable& table,
                                                TrainerSession::Factory new_session);

// Returns the service shardkeep.v1.Peer. The arguments must outlive it.
std::unique_ptr<grpc::Service> NewPeerService(const WorkerOptions& options,
                                              const Telemetry& telemetry, ModelTable& table,
                                              SmallCollectiveServer& collectives);

}  // namespace shardkeep
