#pragma once

#include <memory>
#include <vector>

#include "client/session.h"
#include "common/temporary_directory.h"
#include "server/service.h"
#include "tests/support/expect.h"
#include "tests/support/fake_gpu/world.h"
#include "worker/device/cuda/cuda_device.h"
#include "worker/worker.h"

namespace shardkeep {

struct ClusterShape {
  std::string name;
  int members;
  std::string transport = "auto";
  std::optional<fake::Timing> fake_gpus = std::nullopt;
  bool embedded = false;  // A trainer and its worker count as one process.
  Delays delays = {};
};

inline void PrintTo(const ClusterShape& shape, std::ostream* out) { *out << shape.name; }

// A coordinator, workers and their trainers' sessions in one process, over real sockets, so that
// the sanitizers see them all.
struct LocalCluster {
  explicit LocalCluster(const ClusterShape& shape)
      : world(shape.fake_gpus ? std::make_shared<fake::World>(*shape.fake_gpus, 0) : nullptr),
        coordinator(Must(CoordinatorServer::Start(
            {{"127.0.0.1", 0}, directory.path() / "state.db", absl::Seconds(30)}))) {
    for (int rank = 0; rank < shape.members; ++rank) {
      fake::Process* process =
          worker_processes.emplace_back(world ? &world->NewProcess() : nullptr);
      const Backend backend{NewDevice(process, rank), world ? world->Nccl(*process) : nullptr,
                            shape.embedded ? std::make_shared<Handoff>() : nullptr};
      workers.push_back(Must(Worker::Start({.coordinator = coordinator->address(),
                                            .job = "job",
                                            .rank = rank,
                                            .world_size = shape.members,
                                            .socket_path = directory.path() / absl::StrCat(rank),
                                            .transport = shape.transport,
                                            .timeout = absl::Seconds(60),
                                            .delays = shape.delays,
                                            .backend = backend})));
      trainer_devices.push_back(shape.embedded
                                    ? backend.device
                                    : NewDevice(world ? &world->NewProcess() : nullptr, rank));
      sessions.push_back(Must(Session::Connect({.worker = workers.back()->address(),
                                                .device = trainer_devices.back(),
                                                .handoff = backend.handoff})));
    }
  }

  std::shared_ptr<Device> NewDevice(fake::Process* process, int gpu) const {
    if (!world) return Must(OpenDevice("cpu", 0));
    return std::make_shared<CudaDevice>(world->Cuda(*process, gpu));
  }

  const TemporaryDirectory directory = Must(TemporaryDirectory::Make());
  const std::shared_ptr<fake::World> world;
  std::unique_ptr<CoordinatorServer> coordinator;
  std::vector<fake::Process*> worker_processes;
  std::vector<std::unique_ptr<Worker>> workers;
  std::vector<std::shared_ptr<Device>> trainer_devices;
  std::vector<std::unique_ptr<Session>> sessions;
};

}  // namespace shardkeep
