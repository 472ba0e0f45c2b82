#include "client/cli/checkpoint.h"
#include "client/cli/drain.h"
#include "client/cli/launcher.h"
#include "client/cli/status.h"

int main(int argc, char** argv) {
  shardkeep::Flags flags("shardkeep", "Runs and inspects Shardkeep jobs.");
  shardkeep::Flags run = flags.AddSubcommand(
      "run", "Start and supervise a coordinator, workers, and a trainer beside each worker");
  shardkeep::Flags status = flags.AddSubcommand("status", "Show jobs, members and groups");
  shardkeep::Flags drain =
      flags.AddSubcommand("drain", "Let members leave a running job at the end of a step");
  shardkeep::Flags checkpoint = flags.AddSubcommand("checkpoint", "Work on a checkpoint's files");
  shardkeep::RunOptions run_options;
  shardkeep::StatusOptions status_options;
  shardkeep::DrainOptions drain_options;
  run_options.AddTo(run);
  status_options.AddTo(status);
  drain_options.AddTo(drain);
  shardkeep::CheckpointCommand checkpoint_command(checkpoint);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  if (run.chosen()) return Launch(run_options);
  if (drain.chosen()) return Drain(drain_options);
  return status.chosen() ? ShowStatus(status_options) : checkpoint_command.Run();
}
