#include "common/base/daemon.h"

#include <sys/resource.h>

#include <limits>

#include "absl/synchronization/mutex.h"
#include "common/base/defaults.h"
#include "common/base/file_descriptor.h"
#include "common/base/signals.h"

namespace shardkeep {

void PrepareForManyCallers() {
  // The usual soft limit of 1024 is too few for a coordinator, which has a socket for each worker.
  if (rlimit descriptors{}; getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);
  }
  // Distributions build Abseil with deadlock detection on, which slows down every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

Daemon::Daemon(Flags& flags) {
  flags.Add({"--log-level", "The least severe messages to log", "SHARDKEEP_LOG_LEVEL"}, log_level_,
            {"info", "warning", "error"});
  AddLogFormatFlag(flags, log_format_);
  flags.Add({"--ready-fd", "Write the address to this descriptor once serving, and close it"},
            ready_fd_, 0, std::numeric_limits<int>::max());

  PrepareForManyCallers();
  std::signal(SIGPIPE, SIG_IGN);  // Gloo writes to sockets whose peer may have died.
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit should fail only the checkpoint.
  sigemptyset(&stop_signals_);
  sigaddset(&stop_signals_, SIGQUIT);
  // A launcher has its daemons ignore some of these, so that they outlast the trainers.
  for (const int signal : kStopSignals) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&stop_signals_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &stop_signals_, nullptr);
}

void Daemon::StartLogging(LogSource source) const {
  source.json = log_format_ == "json";
  InitLogging(source, SeverityNamed(log_level_));
}

int Daemon::Fail(const absl::Status& status) {
  LogError(status.message());
  return 1;
}

std::optional<int> Daemon::TakeSignal() const {
  const timespec no_wait{};
  const int signal = sigtimedwait(&stop_signals_, nullptr, &no_wait);
  return signal < 0 ? std::nullopt : std::optional(signal);
}

int Daemon::Serve(const std::string& address) const {
  LogInfo("serving at ", address);
  if (const FileDescriptor ready(ready_fd_); ready.valid()) {
    const std::string line = address + "\n";
    if (write(ready.get(), line.data(), line.size()) < 0) {
      LogWarning(SystemError("cannot write to --ready-fd").message());
    }
  }
  int received = 0;
  sigwait(&stop_signals_, &received);
  LogInfo("stopping");
  return received;
}

}  // namespace shardkeep
