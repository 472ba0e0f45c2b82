#include <fcntl.h>

#include <fstream>
#include <iostream>

#include "client/cli/commands.h"
#include "common/base/file_descriptor.h"
#include "common/base/limits.h"
#include "common/status.h"

namespace shardkeep {
namespace {

absl::StatusOr<std::string> MakeToken(const TokenOptions& options) {
  SK_ASSIGN_OR_RETURN(const Credentials credentials, options.credentials.Load());
  if (!options.user.empty()) {
    SK_RETURN_IF_ERROR(CheckName("a user's name", options.user));
    if (!options.job.empty() || options.read_only) {
      return Invalid("--user goes with neither --job nor --read-only.");
    }
    if (credentials.has_secret()) return credentials.ForUser(options.user).token;
    return Invalid(
        "a user's token is made from the coordinator's secret. Give that as --token-file.");
  }
  if (options.job.empty()) {
    if (options.read_only) return Invalid("a read-only token is for one job. Give --job.");
    if (credentials.token.empty()) return Credentials::NewSecret();
    return Invalid(
        "give --job to make a job's token from this secret. For a new secret, give none: ",
        "unset $SHARDKEEP_TOKEN and $SHARDKEEP_TOKEN_FILE.");
  }
  SK_RETURN_IF_ERROR(CheckName("a job's name", options.job));
  if (credentials.token.empty()) {
    return Invalid("a job's token is made from the coordinator's secret. Give --token-file.");
  }
  SK_RETURN_IF_ERROR(credentials.CheckFitsJob(options.job));
  return (options.read_only ? credentials.ForReading(options.job) : credentials.ForJob(options.job))
      .token;
}

}  // namespace

void TokenOptions::AddTo(Flags& flags) {
  flags.Add({"--job", "Make this job's token from the secret; by default a new secret"}, job);
  flags.Add({"--user", "Make a token for all jobs that are named NAME@ and then this"}, user);
  flags.AddSwitch({"--read-only", "Make one that can only subscribe to the job's weights"},
                  read_only);
  flags.Add({"-o,--output", "Write it to a new file that only you can read"}, output);
  credentials.AddTo(flags, /*listens=*/false);
}

absl::Status PrintToken(const TokenOptions& options) {
  SK_ASSIGN_OR_RETURN(std::string line, MakeToken(options));
  line += '\n';
  if (options.output.empty()) {
    std::cout << line;
    return absl::OkStatus();
  }
  std::string old(line.size() + 1, '\0');
  old.resize(std::ifstream(options.output).read(old.data(), std::ssize(old)).gcount());
  if (old == line) return absl::OkStatus();
  // Never overwrite a file, since a changed secret would lock running jobs out.
  const FileDescriptor file(
      open(options.output.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.valid() && write(file.get(), line.data(), line.size()) == std::ssize(line)) {
    return absl::OkStatus();
  }
  return Unavailable(SystemError("cannot write ", options.output).message(), ". Change --output.");
}

}  // namespace shardkeep
