#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>

#include "client/cli/child.h"

namespace shardkeep {

// Keeps processes that have done a trainer's imports, and turns them into trainers. Their side is
// client/python/shardkeep/spare.py.
class Spares {
 public:
  // It keeps `count` of them, for a node with this many `members`.
  Spares(int count, int members) : count_(count), members_(members) {}

  // Starts a trainer for the node's member at `local`, from a spare if it replaces another. New
  // spares then learn from that trainer what to import.
  absl::StatusOr<Child> StartTrainer(const std::string& name, int local, const Command& command);
  void OnEnded(pid_t pid, int wait_status);

 private:
  struct Spare {
    Child process;
    int local;
    FileDescriptor orders;  // It gets the trainer's variables through this pipe.
  };

  std::optional<Child> Promote(int local, const Command& command);
  absl::Status Add(int local, Command command, pid_t trainer);

  const int count_;
  const int members_;
  std::set<int> started_;     // These members have had a trainer.
  std::deque<Spare> spares_;  // The oldest comes first.
};

}  // namespace shardkeep
