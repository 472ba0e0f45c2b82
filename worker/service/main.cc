#include "common/base/daemon.h"
#include "worker/base/flags.h"
#include "worker/service/worker.h"

int main(int argc, char** argv) {
  using namespace shardkeep;  // NOLINT(google-build-using-namespace)

  Flags flags("shardkeep-worker", "Holds a shard of a model's training state beside one trainer.");
  WorkerFlags worker_flags(flags);
  Daemon daemon(flags);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  const auto options = worker_flags.Options();
  daemon.StartLogging(options.ok()
                          ? LogSource{.name = "worker", .job = options->job, .rank = options->rank}
                          : LogSource{"worker"});
  if (!options.ok()) return Daemon::Fail(options.status());

  const auto worker = Worker::Start(*options, [&] { return daemon.CheckNotStopped(); });
  if (!worker.ok()) return Daemon::Fail(worker.status());
  daemon.Serve((*worker)->address());
  (*worker)->Drain([&] { return daemon.CheckNotStopped(); });
  return 0;
}
