#include "client/cli/mps.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/clock.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {
namespace {

constexpr const char* kMpsControl = "nvidia-cuda-mps-control";
constexpr absl::Duration kMpsTimeout = absl::Seconds(5);

// CUDA looks for the daemon's socket in the same place.
bool MpsIsOn() {
  const char* folder = std::getenv("CUDA_MPS_PIPE_DIRECTORY");
  std::error_code ignored;
  return std::filesystem::exists(
      std::filesystem::path(folder == nullptr ? "/tmp/nvidia-mps" : folder) / "control", ignored);
}

absl::StatusOr<pid_t> StartMpsControl(const FileDescriptor& input, const FileDescriptor& output) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  std::string program = kMpsControl;
  const std::array<char*, 2> argv = {program.data(), nullptr};
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, kMpsControl, &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) return pid;
  errno = error;
  return SystemError("cannot run ", kMpsControl, " from PATH");
}

absl::StatusOr<std::string> ReadMpsAnswer(const FileDescriptor& source, const Deadline& deadline) {
  std::string answer;
  while (!deadline.passed()) {
    pollfd readable{source.get(), POLLIN, 0};
    if (poll(&readable, 1, static_cast<int>(absl::ToInt64Milliseconds(deadline.left())) + 1) <= 0) {
      continue;
    }
    std::array<char, 4096> chunk{};
    const ssize_t size = read(source.get(), chunk.data(), chunk.size());
    if (size <= 0) return std::string(absl::StripAsciiWhitespace(answer));
    answer.append(chunk.data(), size);
  }
  return TimedOut(kMpsControl, " gave no answer within ", absl::FormatDuration(deadline.length()));
}

// Gives the control program one command, and returns what it prints.
absl::StatusOr<std::string> AskMps(const std::string& command, const Deadline& deadline) {
  const FileDescriptor input(memfd_create("mps-command", MFD_CLOEXEC));
  const std::string line = command + "\n";
  std::array<int, 2> ends{};
  if (pwrite(input.get(), line.data(), line.size(), 0) != std::ssize(line) ||
      pipe2(ends.data(), O_CLOEXEC) != 0) {
    return SystemError("cannot pass a command to ", kMpsControl);
  }
  const FileDescriptor output(ends[0]);
  const absl::StatusOr<pid_t> pid = StartMpsControl(input, FileDescriptor(ends[1]));
  SK_RETURN_IF_ERROR(pid.status());
  absl::StatusOr<std::string> answer = ReadMpsAnswer(output, deadline);
  kill(*pid, SIGKILL);
  waitpid(*pid, nullptr, 0);
  return answer;
}

// Reads the table that the command `ps` prints, and returns each client with its server. A client
// in another PID namespace is left out, since its number may also be that of one of our processes.
std::set<std::pair<pid_t, pid_t>> ParseMpsClients(const std::string& table) {
  struct stat own_namespace {};
  stat("/proc/self/ns/pid", &own_namespace);
  std::set<std::pair<pid_t, pid_t>> clients;
  std::vector<std::string> titles;
  const std::vector<std::string> lines = absl::StrSplit(table, '\n');
  for (const std::string& line : lines) {
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (!words.empty() && words.front() == "PID") titles = words;
    std::map<std::string, std::string> row;
    for (size_t i = 0; i < std::min(titles.size(), words.size()); ++i) row[titles[i]] = words[i];
    pid_t client = 0;
    pid_t server = 0;
    if (absl::SimpleAtoi(row["PID"], &client) && absl::SimpleAtoi(row["SERVER"], &server) &&
        row["NAMESPACE"] == absl::StrCat(own_namespace.st_ino)) {
      clients.emplace(client, server);
    }
  }
  return clients;
}

}  // namespace

absl::StatusOr<int> TerminateMpsClients(const std::vector<pid_t>& processes) {
  if (processes.empty() || !MpsIsOn()) return 0;
  const Deadline deadline(kMpsTimeout);
  SK_ASSIGN_OR_RETURN(const std::string table, AskMps("ps", deadline));
  int count = 0;
  absl::Status status;
  for (const auto& [client, server] : ParseMpsClients(table)) {
    if (std::ranges::count(processes, client) == 0) continue;
    const std::string command = absl::StrCat("terminate_client ", server, " ", client);
    SK_ASSIGN_OR_RETURN(const std::string answer, AskMps(command, deadline));
    if (answer != "0") {
      status.Update(Unavailable(kMpsControl, " answered \"", answer, "\" to ", command));
    }
    ++count;
  }
  SK_RETURN_IF_ERROR(status);
  return count;
}

}  // namespace shardkeep
