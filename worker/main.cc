#include <limits>

#include "common/daemon.h"
#include "common/defaults.h"
#include "common/flags.h"
#include "common/limits.h"
#include "common/status.h"
#include "worker/worker.h"

namespace shardkeep {
namespace {

// The flags that WorkerOptions holds in another form.
struct RawFlags {
  std::string coordinator = kDefaultCoordinator;
  std::string delays;
  double connect_timeout = absl::ToDoubleSeconds(WorkerOptions().connect_timeout);
  double timeout = kDefaultTimeoutSeconds;
};

void AddFlags(Flags& flags, WorkerOptions& options, RawFlags& raw) {
  constexpr int kMaxPort = 65535;
  flags.Add({"--coordinator", "HOST:PORT of the coordinator", "SHARDKEEP_COORDINATOR"},
            raw.coordinator);
  flags.Add({"--job", "The job to join", "SHARDKEEP_JOB", true}, options.job);
  flags.Add({"--rank", "This member's rank in the job", "RANK", true}, options.rank, 0,
            kMaxMembers - 1);
  flags.Add({"--world-size", "The number of members in the job", "WORLD_SIZE", true},
            options.world_size, 1, kMaxMembers);
  flags.Add({"--socket", "The path of the Unix socket for the trainer", "SHARDKEEP_SOCKET", true},
            options.socket_path);
  flags.Add({"--host", "The address for peers and metrics; by default that facing the coordinator",
             "SHARDKEEP_HOST"},
            options.host);
  flags.Add({"--peer-port", "The port for votes; 0 takes any", "SHARDKEEP_PEER_PORT"},
            options.peer_port, 0, kMaxPort);
  flags.Add({"--metrics-port", "The port for /metrics; 0 takes any", "SHARDKEEP_METRICS_PORT"},
            options.metrics_port, 0, kMaxPort);
  AddDeviceFlag(flags, options.device);
  AddTransportFlag(flags, options.transport);
  flags.Add({"--failure-domain", "What this worker fails together with; by default its host",
             "SHARDKEEP_FAILURE_DOMAIN"},
            options.failure_domain);
  flags.Add(
      {"--memory-limit", "Refuse models that need more bytes than this in all; 0 for no limit",
       "SHARDKEEP_MEMORY_LIMIT"},
      options.memory_limit, int64_t{0}, std::numeric_limits<int64_t>::max());
  flags.Add({"--connect-timeout", "Seconds to keep trying the coordinator at the start, and peers",
             "SHARDKEEP_CONNECT_TIMEOUT"},
            raw.connect_timeout, 1.0, 1e6);
  AddTimeoutFlag(flags, raw.timeout);
  flags.Add({"--inject-delay", "Slow stages down to try out dashboards, as in reduce=20ms,vote=1s",
             "SHARDKEEP_INJECT_DELAY"},
            raw.delays);
}

absl::Status Serve(const Daemon& daemon, WorkerOptions options, const RawFlags& raw) {
  SK_ASSIGN_OR_RETURN(options.coordinator, Address::Parse(raw.coordinator));
  SK_ASSIGN_OR_RETURN(options.delays, ParseDelays(raw.delays));
  options.connect_timeout = absl::Seconds(raw.connect_timeout);
  options.timeout = absl::Seconds(raw.timeout);
  SK_ASSIGN_OR_RETURN(const auto worker,
                      Worker::Start(std::move(options), [&] { return daemon.CheckNotStopped(); }));
  daemon.Serve(worker->address());
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) {
  shardkeep::Flags flags("shardkeep-worker",
                         "Holds a shard of a model's training state beside one trainer.");
  shardkeep::WorkerOptions options;
  shardkeep::RawFlags raw;
  AddFlags(flags, options, raw);
  shardkeep::Daemon daemon(flags);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  daemon.StartLogging(absl::StrCat("worker ", options.rank));
  const absl::Status status = Serve(daemon, std::move(options), raw);
  return status.ok() ? 0 : shardkeep::Daemon::Fail(status);
}
