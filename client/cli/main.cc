#include "client/cli/commands.h"
#include "client/cli/say.h"

namespace shardkeep {
namespace {

template <typename Options>
struct Subcommand {
  Subcommand(Flags& program, const std::string& name, const std::string& help)
      : flags(program.AddSubcommand(name, help)) {
    options.AddTo(flags);
  }

  Flags flags;
  Options options;
};

int Main(int argc, char** argv) {
  Flags flags("shardkeep", "Runs and inspects Shardkeep jobs.");
  Subcommand<RunOptions> run(
      flags, "run", "Start and supervise a coordinator, workers, and a trainer beside each worker");
  Subcommand<StatusOptions> status(flags, "status", "Show jobs, members, shards and events");
  Subcommand<TopOptions> top(flags, "top", "Watch a job, and see what limits it");
  Subcommand<TraceOptions> trace(flags, "trace",
                                 "Write all ranks' recent work as a Perfetto timeline");
  Subcommand<DrainOptions> drain(flags, "drain",
                                 "Let members leave a running job at the end of a step");
  Subcommand<TokenOptions> token(flags, "token", "Make a coordinator's secret, or a job's token");
  Flags checkpoint = flags.AddSubcommand("checkpoint", "Work on a checkpoint's files");
  CheckpointCommand checkpoint_command(checkpoint);
  if (const auto exit_code = flags.Parse(argc, argv)) return *exit_code;
  if (run.flags.chosen()) return Launch(run.options);
  if (status.flags.chosen()) return ReportOutcome(ShowStatus(status.options));
  if (top.flags.chosen()) return ReportOutcome(ShowTop(top.options));
  if (trace.flags.chosen()) return ReportOutcome(WriteTrace(trace.options));
  if (drain.flags.chosen()) return ReportOutcome(Drain(drain.options));
  if (token.flags.chosen()) return ReportOutcome(PrintToken(token.options));
  return checkpoint_command.Run();
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) { return shardkeep::Main(argc, argv); }
