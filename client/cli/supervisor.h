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

#include "absl/time/time.h"

namespace shardkeep {

// Gives the supervisor process its signals, and a temporary directory.
class Supervisor {
 public:
  struct Stop {
    int signal;      // SIGKILL if the user's process is gone.
    bool delivered;  // It came from the terminal, so the whole process group has had it.
  };

  Supervisor(pid_t process_group, std::filesystem::path directory)
      : process_group_(process_group), directory_(std::move(directory)) {}

  // The user's process group. Children join it, so that terminal input and job control reach them.
  pid_t process_group() const { return process_group_; }
  // A private directory, which is removed at the end.
  const std::filesystem::path& directory() const { return directory_; }

  // Waits until a child ends, a signal asks the launch to stop, or `timeout` passes.
  void Wait(absl::Duration timeout);
  const std::optional<Stop>& stop() const { return stop_; }
  // Forgets the signal, when the caller has handled it without stopping.
  void ClearStop() { stop_.reset(); }

 private:
  pid_t process_group_;
  std::filesystem::path directory_;
  std::optional<Stop> stop_;
};

// Forks the supervisor, runs `work` there, and returns its result. The caller must have no threads.
int RunSupervised(const std::function<int(Supervisor&)>& work);

}  // namespace shardkeep
