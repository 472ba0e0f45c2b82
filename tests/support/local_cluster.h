#pragma once

#include <memory>
#include <vector>

#include "client/session.h"
#include "common/base/temporary_directory.h"
#include "common/device/cuda/cuda_device.h"
#include "server/service.h"
#include "tests/support/expect.h"
#include "tests/support/fake_gpu/world.h"
#include "worker/service/worker.h"

namespace shardkeep {

struct ClusterShape {
  std::string name;
  int members;
  std::string transport = "auto";
  std::optional<fake::Timing> fake_gpus = std::nullopt;
  bool embedded = false;  // A trainer and its worker count as one process.
  Delays delays = {};
  absl::Duration timeout = absl::Seconds(60);
  absl::Duration lease = absl::Seconds(30);
  int64_t memory_limit = 0;
};

inline void PrintTo(const ClusterShape& shape, std::ostream* out) { *out << shape.name; }

// A coordinator, workers and their trainers' sessions in one process, over real sockets, so that
// the sanitizers see them all.
struct LocalCluster {
  explicit LocalCluster(ClusterShape given, FaultPolicy policy = {})
      : shape(std::move(given)),
        faults(policy),
        world(shape.fake_gpus ? std::make_shared<fake::World>(*shape.fake_gpus, 0) : nullptr),
        backends(shape.members),
        worker_processes(shape.members),
        workers(shape.members),
        trainer_processes(shape.members),
        trainer_devices(shape.members),
        sessions(shape.members) {
    StartCoordinator({"127.0.0.1", 0});
    for (int rank = 0; rank < shape.members; ++rank) {
      StartWorker(rank);
      Connect(rank);
    }
  }

  void StartCoordinator(const Address& listen) {
    coordinator = nullptr;
    coordinator =
        Must(CoordinatorServer::Start({listen, directory.path() / "state.db", shape.lease}));
    address = coordinator->address();
  }

  void StartWorker(int rank) {
    fake::Process* process = worker_processes[rank] = NewProcess();
    backends[rank] = {NewDevice(process, rank), world ? world->Nccl(*process) : nullptr,
                      shape.embedded ? std::make_shared<Handoff>() : nullptr};
    workers[rank] = Must(Worker::Start({.coordinator = address,
                                        .job = "job",
                                        .rank = rank,
                                        .world_size = shape.members,
                                        .socket_path = directory.path() / absl::StrCat(rank),
                                        .transport = shape.transport,
                                        .memory_limit = shape.memory_limit,
                                        .timeout = shape.timeout,
                                        .delays = shape.delays,
                                        .backend = backends[rank],
                                        .faults = faults}));
  }

  void Connect(int rank, std::function<void()> release_memory = nullptr) {
    sessions[rank] = nullptr;
    trainer_processes[rank] = shape.embedded ? worker_processes[rank] : NewProcess();
    trainer_devices[rank] =
        shape.embedded ? backends[rank].device : NewDevice(trainer_processes[rank], rank);
    sessions[rank] =
        Must(Session::Connect({.worker = workers[rank]->address(),
                               .release_memory = std::move(release_memory),
                               .channel = shape.embedded ? workers[rank]->NewChannel() : nullptr,
                               .device = trainer_devices[rank],
                               .handoff = backends[rank].handoff}));
  }

  // Calls `action` with a worker's process on the imitated GPUs, under their lock.
  template <typename Action>
  auto WithWorker(int rank, const Action& action) const {
    const std::lock_guard lock(world->mutex);
    return action(*worker_processes[rank]);
  }

  fake::Process* NewProcess() const { return world ? &world->NewProcess() : nullptr; }

  std::shared_ptr<Device> NewDevice(fake::Process* process, int gpu) const {
    if (!world) return Must(OpenDevice("cpu", 0));
    return std::make_shared<CudaDevice>(world->Cuda(*process, gpu));
  }

  const ClusterShape shape;
  const FaultPolicy faults;
  const TemporaryDirectory directory = Must(TemporaryDirectory::Make());
  const std::shared_ptr<fake::World> world;
  std::unique_ptr<CoordinatorServer> coordinator;
  Address address;
  // By rank.
  std::vector<Backend> backends;
  std::vector<fake::Process*> worker_processes;
  std::vector<std::unique_ptr<Worker>> workers;
  std::vector<fake::Process*> trainer_processes;
  std::vector<std::shared_ptr<Device>> trainer_devices;
  std::vector<std::unique_ptr<Session>> sessions;
};

}  // namespace shardkeep
