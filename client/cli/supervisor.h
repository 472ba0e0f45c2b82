// Makes sure that a launch leaves nothing behind, however it ends.
//
// A process cannot clean up after its own SIGKILL, so there are two: the one that the user started,
// and its child, the supervisor, which does the work. Each adopts orphaned descendants, and kills
// them all when the other is gone. The supervisor has a process group of its own, so that it also
// survives a kill of the user's group.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/clock.h"

namespace shardkeep {

// Gives the supervisor process its signals, and a temporary directory.
class Supervisor {
 public:
  struct Signal {
    int number;
    bool delivered;  // The trainers have had it too, as it came from the terminal.
  };

  Supervisor(pid_t process_group, std::filesystem::path directory)
      : process_group_(process_group), directory_(std::move(directory)) {}

  // The user's process group. Children join it, so that terminal input and job control reach them.
  pid_t process_group() const { return process_group_; }
  // A private directory, which is removed at the end.
  const std::filesystem::path& directory() const { return directory_; }

  // Waits until a child ends, a signal comes, or `timeout` passes.
  void Wait(absl::Duration timeout);
  // The signal that asks the launch to stop.
  const std::optional<Signal>& stop() const { return stop_; }
  // Whether it must do so without saving: after a second Ctrl-C, or if the user's process is gone.
  bool forced() const { return forced_; }
  // Forgets that signal, when the caller has handled it without stopping.
  void ClearStop();
  // Returns the SIGUSR1s and SIGUSR2s since the last call. They are meant for the trainers.
  std::vector<int> TakeWarnings() { return std::exchange(warnings_, {}); }

 private:
  struct CtrlC {
    int64_t at_ns;
    bool typed;
    bool repeated;
  };

  pid_t process_group_;
  std::filesystem::path directory_;
  std::optional<Signal> stop_;
  // Until this passes, a signal is taken for a copy of one that was cleared.
  std::optional<Deadline> echoes_;
  std::optional<CtrlC> interrupt_;  // The latest.
  bool forced_ = false;
  std::vector<int> warnings_;
};

// Forks the supervisor, runs `work` there, and returns its result. The caller must have no threads.
int RunSupervised(const std::function<int(Supervisor&)>& work);

}  // namespace shardkeep
