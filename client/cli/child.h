#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"
#include "common/base/signals.h"

namespace shardkeep {

inline constexpr int kTerminated = kSignalledBase + SIGTERM;

struct Command {
  std::vector<std::string> words;                // The program's path, and its arguments.
  std::map<std::string, std::string> variables;  // They override this process's environment.
  pid_t process_group = 0;
  // A daemon reads no input, and is given --ready-fd. It ignores the signals that stop a job, which
  // are the launcher's to act on, and ends on SIGQUIT.
  bool daemon = false;
  bool heeds_sigterm = false;  // For a daemon.
  int inherited_fd = -1;       // It stays open in the new program.
};

struct Pipe {
  static absl::StatusOr<Pipe> Make();

  FileDescriptor read_end;
  FileDescriptor write_end;
};

// A process that this one started. The kernel kills it if this one dies.
class Child {
 public:
  static absl::StatusOr<Child> Start(std::string name, Command command);

  const std::string& name() const { return name_; }
  void set_name(std::string name) { name_ = std::move(name); }
  pid_t pid() const { return pid_; }
  bool running() const { return !wait_status_; }
  // For a daemon, this descriptor becomes readable once it serves or has exited.
  int ready_descriptor() const { return ready_.get(); }

  // Records a result of waitpid, if it is about this process.
  void OnEnded(pid_t pid, int wait_status) {
    if (pid == pid_ && running()) wait_status_ = wait_status;
  }
  // Also wakes a stopped process, so that it gets the signal.
  void Signal(int signal) const;

  // If the process runs, ends its GPU work, kills it, and waits for it.
  void Kill();

  // Once it has ended, these give the exit code as a shell would, and the same in words.
  int exit_code() const;
  std::string DescribeExit() const;

 private:
  Child(std::string name, pid_t pid, FileDescriptor ready)
      : name_(std::move(name)), pid_(pid), ready_(std::move(ready)) {}

  std::string name_;
  pid_t pid_;
  FileDescriptor ready_;
  std::optional<int> wait_status_;
};

// Call this before killing processes, so that others which share their GPU under MPS are not
// harmed. A failure is only reported, since the processes must end all the same.
void EndGpuWork(const std::vector<pid_t>& processes);

// The exit code that a shell gives for a result of waitpid.
int ExitCodeOf(int wait_status);

}  // namespace shardkeep
