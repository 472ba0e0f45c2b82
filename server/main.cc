#include "common/daemon.h"
#include "common/defaults.h"
#include "common/flags.h"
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
  AddLeaseFlag(flags, lease);
  Daemon daemon(flags);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  daemon.StartLogging("coordinator");

  const auto address = Address::Parse(listen);
  if (!address.ok()) return Daemon::Fail(address.status());
  const auto server = CoordinatorServer::Start({*address, state, absl::Seconds(lease)});
  if (!server.ok()) return Daemon::Fail(server.status());
  daemon.Serve((*server)->address().ToString());
  return 0;
}
