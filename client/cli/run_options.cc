#include "client/cli/run_options.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <span>

#include "absl/strings/match.h"
#include "common/base/digest.h"
#include "common/base/limits.h"
#include "common/base/paths.h"
#include "common/status.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool IsProgram(const fs::path& path) { return IsFile(path) && access(path.c_str(), X_OK) == 0; }

// A file that cannot be read, as a program need not be, counts by its name.
void AddContent(const fs::path& path, Digest& digest) {
  std::ifstream file(path, std::ios::binary);
  if (!file.is_open()) digest.AddText(path.filename().string());
  std::string block(1 << 16, '\0');
  while (file.read(block.data(), std::ssize(block)).gcount() > 0) {
    digest.AddText({block.data(), static_cast<size_t>(file.gcount())});
  }
}

bool IsScript(const std::string& word) {
  return (word.ends_with(".py") || word.ends_with(".sh")) && IsFile(word);
}

}  // namespace

void RunOptions::AddTo(Flags& flags) {
  flags.Add({"-n,--nproc", "The number of members on this node"}, members, 1, kMaxMembers);
  flags.Add({"--nnodes", "The number of nodes, each with its own `shardkeep run`"}, nodes, 1,
            kMaxMembers);
  flags.Add({"--node-rank", "This node's place among them; by default the order of arrival"},
            node_rank, 0, kMaxMembers - 1);
  flags.Add({"--job", "The job's name; by default a new one"}, job);
  flags.Add(
      {"--run-id", "Tells this start of the job from others of its name; the same on all nodes"},
      run_id);
  flags.AddSwitch({"--join", "Join a live job of this name even if its script or arguments differ"},
                  join);
  flags.Add({"--coordinator", "HOST:PORT of a running coordinator; by default one is started",
             "SHARDKEEP_COORDINATOR"},
            coordinator);
  AddDeviceFlag(flags, device);
  AddTransportFlag(flags, transport);
  flags.Add(
      {"--mode", "Where workers run; auto is embedded only on a GPU without MPS", "SHARDKEEP_MODE"},
      mode, {"auto", "daemon", "embedded"});
  AddFaultFlags(flags, faults);
  flags.Add({"--spares", "How many processes on this node wait to replace a trainer, imports done",
             "SHARDKEEP_SPARES"},
            spares, 0, kMaxMembers);
  AddLeaseFlag(flags, lease);
  AddTimeoutFlag(flags, timeout);
  AddGraceFlag(flags, grace);
  flags.Add({"--connect-timeout", "Seconds to keep trying the coordinator at the start",
             "SHARDKEEP_CONNECT_TIMEOUT"},
            connect_timeout, 1.0, 1e6);
  flags.Add({"--metrics-port", "The first worker's port; the others count up, and 0 takes any",
             "SHARDKEEP_METRICS_PORT"},
            metrics_port, 0, kMaxPort);
  flags.Add({"--peer-port", "Like --metrics-port, for gRPC between workers", "SHARDKEEP_PEER_PORT"},
            peer_port, 0, kMaxPort);
  AddLogFormatFlag(flags, log_format);
  credentials.AddTo(flags, /*listens=*/true);
  flags.AddCommand({"SCRIPT ARGS...", "After the options, a .py file or any executable"}, command);
}

absl::Status RunOptions::Check() const {
  if (nodes > 1 && (coordinator.empty() || job.empty())) {
    return Invalid("nodes find each other through a coordinator. Start shardkeep-coordinator, and ",
                   "give every node the same --coordinator and --job.");
  }
  if (transport != "auto" && (device == "cuda") != (transport == "nccl")) {
    return Invalid("the transport ", transport, " does not work on the device ", device,
                   ". Use nccl on cuda, and shm or gloo on cpu.");
  }
  return job.empty() ? absl::OkStatus() : CheckName("a job's name", job);
}

absl::StatusOr<std::vector<std::string>> RunOptions::TrainerWords() const {
  std::vector<std::string> words = command;
  const std::string script = words.front();
  if (absl::EndsWith(script, ".py") && IsFile(script)) {
    // The interpreter beside this program is the one that has the package.
    SK_ASSIGN_OR_RETURN(const std::string python, FindCompanion("python3"));
    if (spares > 0) words.insert(words.begin(), {"-m", "shardkeep.spare"});
    words.insert(words.begin(), {python, "-u"});
    return words;
  }
  if (spares > 0) {
    return Invalid("--spares needs a .py file as the script, and \"", script, "\" is none. Name ",
                   "the file itself, without an interpreter or a wrapper.");
  }
  if (IsProgram(script)) return words;
  if (const auto path = absl::StrContains(script, '/') ? std::nullopt : FindOnPath(script)) {
    words.front() = *path;
    return words;
  }
  return Invalid("cannot run \"", script,
                 "\": ", IsFile(script) ? "it is not executable" : "there is no such file",
                 ". Give a .py file or an executable.");
}

v1::CommandDigest RunOptions::DigestCommand() const {
  Digest script;
  Digest arguments;
  // A program on PATH, such as an interpreter, is part of the host, and counts by its name.
  if (const std::string& program = command.front(); IsScript(program) || IsProgram(program)) {
    AddContent(program, script);
  } else {
    script.AddText(program);
  }
  for (const std::string& word : std::span(command).subspan(1)) {
    if (IsScript(word)) AddContent(word, script);  // As in `python train.py`.
    arguments.AddText(IsScript(word) ? "" : word).Add(0);
  }
  v1::CommandDigest digest;
  digest.set_script(script.value());
  digest.set_arguments(arguments.value());
  return digest;
}

}  // namespace shardkeep
