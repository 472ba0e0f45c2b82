// Makes sure that a launch leaves nothing behind, however it ends.
//
// A process cannot clean up after its own SIGKILL, so there are two: the one that the user started,
// and a keeper below it that does the work. Each adopts orphaned descendants, and kills them all
// when the other is gone. The keeper has a process group of its own, so that it also survives a
// kill of the user's group.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <optional>

#include "absl/time/time.h"

namespace shardkeep {

// What the keeper's work is given.
class Supervisor {
 public:
  struct Stop {
    int signal;      // SIGKILL if the user's process is gone.
    bool delivered;  // It came from the terminal, so the whole process group has had it.
  };

  Supervisor(pid_t process_group, std::filesystem::path directory)
      : process_group_(process_group), directory_(std::move(directory)) {}

  // The user's. Children join it, so that the terminal's input and job control reach them.
  pid_t process_group() const { return process_group_; }
  // Private, and removed at the end.
  const std::filesystem::path& directory() const { return directory_; }

  // Waits until a child ends, a signal asks the launch to stop, or `timeout` passes.
  void Wait(absl::Duration timeout);
  const std::optional<Stop>& stop() const { return stop_; }
  // The signal has been dealt with in another way.
  void CarryOn() { stop_.reset(); }

 private:
  pid_t process_group_;
  std::filesystem::path directory_;
  std::optional<Stop> stop_;
};

// Runs `work` in the keeper, and returns its result in the caller, which must have no threads.
int RunKept(const std::function<int(Supervisor&)>& work);

}  // namespace shardkeep
