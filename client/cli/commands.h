// The subcommands of `shardkeep`. Each has a source file of its own.
#pragma once

#include <string>

#include "client/cli/run_options.h"
#include "client/cli/target.h"

namespace shardkeep {

// `run` starts and supervises a job. It returns the code of the first trainer to fail.
int Launch(const RunOptions& options);

// `status` prints the coordinator's jobs, as text or JSON.
struct StatusOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  bool json = false;
};
absl::Status ShowStatus(const StatusOptions& options);

// `top` shows a job's throughput, and what limits it.
struct TopOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  double interval = 2;
  int count = 0;
};
absl::Status ShowTop(const TopOptions& options);

// `trace` writes the workers' recent work in the Trace Event format, which Perfetto opens.
struct TraceOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  std::string output = "trace.json";
  double seconds = 10;
};
absl::Status WriteTrace(const TraceOptions& options);

// `drain` lets members leave a running job, and waits until they have.
struct DrainOptions {
  void AddTo(Flags& flags);

  TargetOptions target;
  int rank = -1;
  std::string host;
  double timeout = kDefaultTimeoutSeconds;
};
absl::Status Drain(const DrainOptions& options);

// `token` makes a coordinator's secret, or derives a job's token from one.
struct TokenOptions {
  void AddTo(Flags& flags);

  std::string job;
  std::string user;
  bool read_only = false;
  std::string output;
  CredentialFlags credentials;
};
absl::Status PrintToken(const TokenOptions& options);

// `checkpoint` has three subcommands of its own, which work on a checkpoint's files.
class CheckpointCommand {
 public:
  // The command must outlive the parsing of `flags`.
  explicit CheckpointCommand(Flags& flags);

  // Returns the exit code.
  int Run() const;

 private:
  absl::Status Export() const;

  Flags inspect_;
  Flags verify_;
  Flags export_;
  std::string directory_;
  std::string output_;
  bool live_ = false;
  TargetOptions target_;
  std::string model_;
  std::string dtype_;
  double shard_gigabytes_ = 0;
  bool json_ = false;
};

}  // namespace shardkeep
