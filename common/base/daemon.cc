#include "common/base/daemon.h"

#include <sys/resource.h>

#include <limits>

#include "absl/synchronization/mutex.h"
#include "common/base/defaults.h"
#include "common/base/file_descriptor.h"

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
  sigaddset(&stop_signals_, SIGTERM);
  // A launcher has us ignore Ctrl-C, so that the daemons outlast the trainers that it interrupts.
  if (std::signal(SIGINT, SIG_IGN) != SIG_IGN) {
    std::signal(SIGINT, SIG_DFL);
    sigaddset(&stop_signals_, SIGINT);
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

absl::Status Daemon::CheckNotStopped() const {
  const timespec no_wait{};
  if (sigtimedwait(&stop_signals_, nullptr, &no_wait) < 0) return absl::OkStatus();
  return absl::CancelledError("stopped by a signal");
}

void Daemon::Serve(const std::string& address) const {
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
}

}  // namespace shardkeep
