#include "client/cli/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "client/cli/child.h"
#include "client/cli/say.h"
#include "common/base/signals.h"
#include "common/base/temporary_directory.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

int ParentDiedSignal() { return SIGRTMIN; }

sigset_t WatchedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGQUIT, ParentDiedSignal()}) sigaddset(&signals, signal);
  for (const int signal : kStopSignals) sigaddset(&signals, signal);
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) sigdelset(&signals, SIGHUP);  // nohup ignores it.
  return signals;
}

std::vector<pid_t> OwnChildren() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    std::string stat;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid) ||
        !std::getline(std::ifstream(entry.path() / "stat"), stat, '\0')) {
      continue;
    }
    char state = 0;
    pid_t parent = 0;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    if (parent == getpid()) children.push_back(pid);
  }
  return children;
}

void CleanUp(const TemporaryDirectory& directory) {
  // The children of each process that dies become ours, and are killed in the next iteration.
  for (auto children = OwnChildren(); !children.empty(); children = OwnChildren()) {
    EndGpuWork(children);
    std::erase_if(children, [](pid_t child) { return kill(child, SIGKILL) != 0; });
    if (children.empty()) break;
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
  directory.Remove();
}

// Forwards signals to the supervisor until it ends.
int Relay(pid_t supervisor) {
  const sigset_t watched = WatchedSignals();
  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) != supervisor) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&watched, &info);
    if (signal <= 0 || signal == SIGCHLD) continue;
    sigqueue(supervisor, signal, {.sival_int = info.si_code == SI_KERNEL ? 1 : 0});
  }
  return ExitCodeOf(status);
}

}  // namespace

void Supervisor::Wait(absl::Duration timeout) {
  const sigset_t watched = WatchedSignals();
  const timespec limit = absl::ToTimespec(timeout);
  siginfo_t info{};
  const int signal = sigtimedwait(&watched, &info, &limit);
  if (signal <= 0 || signal == SIGCHLD) return;
  // A scheduler signals every process, so that this one gets a signal directly and also relayed.
  const bool relayed = info.si_code == SI_QUEUE;
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    if (relayed) warnings_.push_back(signal);
    return;
  }
  const bool typed = relayed && info.si_value.sival_int == 1;
  if (signal == SIGINT && relayed) {
    const bool soon = interrupt_ && NowNs() - interrupt_->at_ns < kEchoNs;
    if (soon && !(typed && interrupt_->typed)) return;
    interrupt_ = {NowNs(), typed, interrupt_.has_value()};
  }
  const bool impatient =
      signal == SIGINT && relayed && stop_ && (stop_->number != SIGINT || interrupt_->repeated);
  forced_ = forced_ || impatient || signal == SIGQUIT || signal == ParentDiedSignal();
  if (stop_ || (!forced_ && echoes_ && !echoes_->passed())) return;
  stop_ = {signal == ParentDiedSignal() ? SIGKILL : signal, typed};
}

void Supervisor::ClearStop() {
  stop_.reset();
  echoes_.emplace(absl::Nanoseconds(kEchoNs));
}

int RunSupervised(const std::function<int(Supervisor&)>& work) {
  sigset_t blocked = WatchedSignals();
  sigaddset(&blocked, SIGTTOU);  // The supervisor writes to the terminal from the background.
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  std::signal(SIGCHLD, SIG_DFL);
  std::signal(SIGPIPE, SIG_IGN);
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  const absl::StatusOr<TemporaryDirectory> made = TemporaryDirectory::Make();
  const pid_t parent = getpid();
  const pid_t pid = made.ok() ? fork() : -1;
  if (pid < 0) return ReportOutcome(made.ok() ? SystemError("cannot fork") : made.status());
  const TemporaryDirectory& directory = *made;
  Supervisor supervisor(getpgrp(), directory.path());
  if (pid > 0) {
    const int exit_code = Relay(pid);
    CleanUp(directory);
    return exit_code;
  }
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  prctl(PR_SET_PDEATHSIG, ParentDiedSignal());
  setpgid(0, 0);
  const int exit_code = getppid() == parent ? work(supervisor) : 1;
  CleanUp(directory);
  _exit(exit_code);
}

}  // namespace shardkeep
