#include "common/base/daemon.h"
#include "common/base/defaults.h"
#include "common/base/flags.h"
#include "common/base/logging.h"
#include "common/net/credential_flags.h"
#include "server/service.h"

int main(int argc, char** argv) {
  using namespace shardkeep;  // NOLINT(google-build-using-namespace)

  std::string listen = kDefaultCoordinator;
  std::string state = "shardkeep-coordinator.db";
  double lease = kDefaultLeaseSeconds;
  Flags flags("shardkeep-coordinator", "Keeps the members, groups and plans of Shardkeep jobs.");
  flags.Add({"--listen", "HOST:PORT to serve on; port 0 takes any free one", "SHARDKEEP_LISTEN"},
            listen);
  flags.Add({"--state", "The SQLite file that holds the jobs", "SHARDKEEP_STATE"}, state);
  int metrics_port = -1;
  flags.Add({"--metrics-port", "Serve /metrics and /targets on this port; 0 takes any",
             "SHARDKEEP_COORDINATOR_METRICS_PORT"},
            metrics_port, 0, kMaxPort);
  AddLeaseFlag(flags, lease);
  CredentialFlags credential_flags;
  credential_flags.AddTo(flags, /*listens=*/true);
  Daemon daemon(flags);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  daemon.StartLogging({"coordinator"});

  const auto address = Address::Parse(listen);
  if (!address.ok()) return Daemon::Fail(address.status());
  if (const auto hosts = NumericHosts(*address); IsLoopback(*address).value_or(false) &&
                                                 hosts.ok() && hosts->front() != address->host &&
                                                 address->host != "localhost") {
    LogWarning("on this host the name ", address->host, " stands for ", hosts->front(),
               ", which no other host can reach. Give --listen an address, or 0.0.0.0.");
  }
  const auto credentials = credential_flags.Load();
  if (!credentials.ok()) return Daemon::Fail(credentials.status());
  const auto server =
      CoordinatorServer::Start({*address, state, absl::Seconds(lease), *credentials,
                                metrics_port < 0 ? std::nullopt : std::optional(metrics_port)});
  if (!server.ok()) return Daemon::Fail(server.status());
  daemon.Serve((*server)->address().ToString());
  return 0;
}
