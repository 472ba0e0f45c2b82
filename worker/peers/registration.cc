#include "worker/peers/registration.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include <fstream>

#include "common/sharding/wire.h"

namespace shardkeep {

// Workers share memory by passing descriptors over abstract sockets, which takes one running
// kernel, one network namespace and one user.
std::string HostId(const std::string& hostname) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return absl::StrCat(hostname, "/", boot, "/", network.st_ino, "/", geteuid());
}

absl::StatusOr<v1::RegisterRequest> DescribeWorker(const WorkerOptions& options,
                                                   const Device& device) {
  v1::RegisterRequest request;
  request.mutable_caller()->set_job(options.job);
  request.mutable_caller()->set_rank(options.rank);
  request.set_world_size(options.world_size);

  utsname system{};
  uname(&system);
  v1::WorkerInfo& worker = *request.mutable_worker();
  worker.set_pid(getpid());
  worker.set_hostname(system.nodename);
  worker.set_host_id(HostId(system.nodename));
  worker.set_failure_domain(options.failure_domain.empty() ? system.nodename
                                                           : options.failure_domain);
  worker.set_device(std::string(NameOf(device.info().kind)));
  worker.set_free_bytes(device.FreeBytes());
  const bool gpu = device.info().kind == DeviceKind::kCuda;
  for (const v1::Transport transport :
       {v1::TRANSPORT_SHM, v1::TRANSPORT_GLOO, v1::TRANSPORT_NCCL}) {
    const bool wanted = options.transport == "auto" || options.transport == NameOf(transport);
    if (wanted && gpu == (transport == v1::TRANSPORT_NCCL)) worker.add_transports(transport);
  }
  if (worker.transports().empty()) {
    return Invalid("the transport ", options.transport, " does not work on the device ",
                   worker.device(), ". Use nccl on cuda, and shm or gloo on cpu.");
  }
  return request;
}

}  // namespace shardkeep
