#include "client/cli/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <cstring>

#include "absl/strings/str_split.h"
#include "client/cli/mps.h"
#include "client/cli/say.h"

namespace shardkeep {
namespace {

std::vector<std::string> Environment(std::map<std::string, std::string> variables) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec in a process with threads, and so may make only system calls.
[[noreturn]] void ExecChild(const Command& command, char** argv, char** envp, pid_t parent,
                            int ready_fd, int error_fd) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  setpgid(0, command.process_group);
  std::signal(SIGPIPE, SIG_DFL);
  if (command.daemon) {
    for (const int signal : kStopSignals) std::signal(signal, SIG_IGN);
    if (command.heeds_sigterm) std::signal(SIGTERM, SIG_DFL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    fcntl(ready_fd, F_SETFD, 0);
  }
  if (command.inherited_fd >= 0) fcntl(command.inherited_fd, F_SETFD, 0);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execve(argv[0], argv, envp);
  const int error = errno;
  [[maybe_unused]] const ssize_t written = write(error_fd, &error, sizeof error);
  _exit(1);
}

}  // namespace

absl::StatusOr<Pipe> Pipe::Make() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return SystemError("cannot make a pipe");
  return Pipe{FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

void EndGpuWork(const std::vector<pid_t>& processes) {
  const absl::Status status = TerminateMpsClients(processes).status();
  if (status.ok()) return;
  Say(absl::StrCat("MPS has not ended the GPU work of a process that must be killed: ",
                   status.message(), ". If others on that GPU now fail, restart MPS."));
}

int ExitCodeOf(int wait_status) {
  return WIFSIGNALED(wait_status) ? kSignalledBase + WTERMSIG(wait_status)
                                  : WEXITSTATUS(wait_status);
}

absl::StatusOr<Child> Child::Start(std::string name, Command command) {
  SK_ASSIGN_OR_RETURN(Pipe ready, Pipe::Make());
  SK_ASSIGN_OR_RETURN(Pipe failure, Pipe::Make());
  if (command.daemon) command.words.push_back(absl::StrCat("--ready-fd=", ready.write_end.get()));
  std::vector<std::string> environment = Environment(command.variables);
  std::vector<char*> argv = Pointers(command.words);
  std::vector<char*> envp = Pointers(environment);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("cannot start ", name);
  if (pid == 0) {
    ExecChild(command, argv.data(), envp.data(), parent, ready.write_end.get(),
              failure.write_end.get());
  }
  failure.write_end = FileDescriptor();
  if (int error = 0; read(failure.read_end.get(), &error, sizeof error) > 0) {
    errno = error;
    return SystemError("cannot run ", command.words.front());
  }
  return Child(std::move(name), pid, std::move(ready.read_end));
}

void Child::Signal(int signal) const {
  if (!running()) return;
  if (signal == SIGKILL) EndGpuWork({pid_});
  sigqueue(pid_, signal, {});  // By this a trainer tells it from one that was sent to all.
  kill(pid_, SIGCONT);
}

void Child::Kill() {
  if (!running()) return;
  EndGpuWork({pid_});
  int status = 0;
  if (kill(pid_, SIGKILL) == 0 && waitpid(pid_, &status, 0) == pid_) wait_status_ = status;
}

int Child::exit_code() const { return ExitCodeOf(wait_status_.value()); }

std::string Child::DescribeExit() const {
  const int status = wait_status_.value();
  const std::string who = absl::StrCat(name_, " (process ", pid_, ")");
  if (!WIFSIGNALED(status)) return absl::StrCat(who, " exited with code ", WEXITSTATUS(status));
  return absl::StrCat(who, " was killed by signal ", WTERMSIG(status), " (",
                      strsignal(WTERMSIG(status)), ")");
}

}  // namespace shardkeep
