#include "worker/base/flags.h"

#include <limits>

#include "common/base/limits.h"
#include "common/net/local_secret.h"
#include "common/status.h"

namespace shardkeep {

WorkerFlags::WorkerFlags(Flags& flags) {
  flags.Add({"--coordinator", "HOST:PORT of the coordinator", "SHARDKEEP_COORDINATOR"},
            coordinator_);
  flags.Add({"--job", "The job to join", "SHARDKEEP_JOB", true}, options_.job);
  flags.Add({"--rank", "This member's rank in the job", "RANK", true}, options_.rank, 0,
            kMaxMembers - 1);
  flags.Add({"--world-size", "The number of members in the job", "WORLD_SIZE", true},
            options_.world_size, 1, kMaxMembers);
  flags.Add({"--local-rank", "Its rank on this host, which chooses its GPU", "LOCAL_RANK"},
            options_.local_rank, 0, kMaxMembers - 1);
  flags.Add({"--socket", "The path of the Unix socket for the trainer", "SHARDKEEP_SOCKET", true},
            options_.socket_path);
  flags.Add({"--host", "The address for peers and metrics; by default that facing the coordinator",
             "SHARDKEEP_HOST"},
            options_.host);
  flags.Add({"--peer-port", "The port for votes; 0 takes any", "SHARDKEEP_PEER_PORT"},
            options_.peer_port, 0, kMaxPort);
  flags.Add({"--metrics-port", "The port for /metrics; 0 takes any", "SHARDKEEP_METRICS_PORT"},
            options_.metrics_port, 0, kMaxPort);
  AddDeviceFlag(flags, options_.device);
  AddTransportFlag(flags, options_.transport);
  flags.AddSwitch({"--share-gpu", "Let ranks of one host share a GPU, slowly, to check results",
                   "SHARDKEEP_SHARE_GPU"},
                  options_.share_gpu);
  flags.Add({"--failure-domain", "Shared by workers that fail together; by default the host",
             "SHARDKEEP_FAILURE_DOMAIN"},
            options_.failure_domain);
  flags.Add(
      {"--memory-limit", "Refuse models that need more bytes than this in all; 0 for no limit",
       "SHARDKEEP_MEMORY_LIMIT"},
      options_.memory_limit, int64_t{0}, std::numeric_limits<int64_t>::max());
  flags.Add({"--connect-timeout", "Seconds to keep trying the coordinator at the start, and peers",
             "SHARDKEEP_CONNECT_TIMEOUT"},
            connect_timeout_, 1.0, 1e6);
  AddTimeoutFlag(flags, timeout_);
  AddGraceFlag(flags, grace_);
  AddFaultFlags(flags, options_.faults);
  flags.Add({"--inject-delay", "Slow stages down to try out dashboards, as in reduce=20ms,vote=1s",
             "SHARDKEEP_INJECT_DELAY"},
            delays_);
  credentials_.AddTo(flags, /*listens=*/true);
}

absl::StatusOr<WorkerOptions> WorkerFlags::Options() const {
  WorkerOptions options = options_;
  SK_ASSIGN_OR_RETURN(options.coordinator, Address::Parse(coordinator_));
  SK_ASSIGN_OR_RETURN(options.delays, ParseDelays(delays_));
  SK_ASSIGN_OR_RETURN(options.credentials, credentials_.Load());
  LocalSecret::Complete(options.credentials, options.coordinator);
  options.connect_timeout = absl::Seconds(connect_timeout_);
  options.timeout = absl::Seconds(timeout_);
  options.grace = absl::Seconds(grace_);
  return options;
}

}  // namespace shardkeep
