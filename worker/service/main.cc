#include "common/base/daemon.h"
#include "common/base/signals.h"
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

  const auto worker = Worker::Start(*options, [&] {
    return daemon.TakeSignal() ? absl::CancelledError("stopped by a signal") : absl::OkStatus();
  });
  if (!worker.ok()) return Daemon::Fail(worker.status());
  const int first = daemon.Serve((*worker)->address());
  bool at_once = first == SIGQUIT;
  const auto check = [&] {
    const std::optional<int> signal = daemon.TakeSignal();
    at_once = at_once || signal == SIGQUIT || signal == SIGINT;
    return at_once ? absl::CancelledError("stopped without saving") : absl::OkStatus();
  };
  if (at_once || (*worker)->Drain(check)) return 0;
  (*worker)->OutlastTrainer(check);
  if (at_once) return 0;
  const absl::Status safe = (*worker)->MakeSafe(
      absl::StrCat("rank ", options->rank, "'s worker has got ", NameOfSignal(first), "."), check);
  return safe.ok() ? 0 : Daemon::Fail(safe);
}
