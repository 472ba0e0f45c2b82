#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// A shell's exit code for a process that a signal has ended is this plus the signal.
inline constexpr int kSignalledBase = 128;
inline constexpr int kTerminated = kSignalledBase + SIGTERM;

struct Command {
  std::vector<std::string> words;                // The first is a path.
  std::map<std::string, std::string> variables;  // On top of this process's.
  pid_t process_group = 0;
  // A daemon ignores Ctrl-C, reads no input, and is given --ready-fd.
  bool daemon = false;
};

// A process that this one started. The kernel kills it if this one dies.
class Child {
 public:
  static absl::StatusOr<Child> Start(std::string name, Command command);

  const std::string& name() const { return name_; }
  pid_t pid() const { return pid_; }
  bool running() const { return !wait_status_; }
  // Of a daemon: readable once it serves, or has ended.
  int ready_descriptor() const { return ready_.get(); }

  // Takes the result of waitpid, if that is about it.
  void OnEnded(pid_t pid, int wait_status) {
    if (pid == pid_ && running()) wait_status_ = wait_status;
  }
  // Also wakes a stopped process, so that it gets the signal.
  void Signal(int signal) const;

  // Ends its work on a GPU and then the process, if it runs, and waits for that.
  void Kill();

  // Once it has ended: the code that a shell would give, and the same in words.
  int exit_code() const;
  std::string Fate() const;

 private:
  Child(std::string name, pid_t pid, FileDescriptor ready)
      : name_(std::move(name)), pid_(pid), ready_(std::move(ready)) {}

  std::string name_;
  pid_t pid_;
  FileDescriptor ready_;
  std::optional<int> wait_status_;
};

// Comes before a signal that ends these processes, so that the others on their GPU are not harmed.
// A failure is only reported, since the processes must end all the same.
void EndGpuWork(const std::vector<pid_t>& processes);

// The exit code that a shell gives for a result of waitpid.
int ExitCodeOf(int wait_status);

}  // namespace shardkeep
