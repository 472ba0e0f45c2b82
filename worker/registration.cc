#include "worker/registration.h"

#include <sys/stat.h>
#include <sys/utsname.h>

#include <fstream>

namespace shardkeep {
namespace {

// Workers share memory by passing descriptors over abstract sockets, which takes one running
// kernel, one network namespace and one user.
std::string HostId(const std::string& hostname) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  return absl::StrCat(hostname, "/", boot, "/", network.st_ino, "/", geteuid());
}

}  // namespace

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
  worker.set_device(options.device);
  worker.set_free_bytes(device.FreeBytes());
  const bool any = options.transport == "auto";
  if (any || options.transport == "shm") worker.add_transports(v1::TRANSPORT_SHM);
  if (any || options.transport == "gloo") worker.add_transports(v1::TRANSPORT_GLOO);
  if (worker.transports().empty()) {
    return Invalid("this release has no transport \"", options.transport,
                   "\". Use --transport auto, shm or gloo.");
  }
  return request;
}

}  // namespace shardkeep
