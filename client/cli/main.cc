#include "client/cli/launcher.h"
#include "client/cli/status.h"

int main(int argc, char** argv) {
  shardkeep::Flags flags("shardkeep", "Runs and inspects Shardkeep jobs.");
  shardkeep::Flags run = flags.AddSubcommand(
      "run", "Start and supervise a coordinator, workers, and a trainer beside each worker");
  shardkeep::Flags status = flags.AddSubcommand("status", "Show jobs, members and groups");
  shardkeep::RunOptions run_options;
  shardkeep::StatusOptions status_options;
  run_options.AddTo(run);
  status_options.AddTo(status);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  return run.chosen() ? Launch(run_options) : ShowStatus(status_options);
}
