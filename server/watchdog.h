#pragma once

#include <map>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// Finds the trainers of a job that hang. A trainer is awaited while another is blocked in a call to
// Shardkeep, and it is neither blocked itself nor making requests. Nothing here is stored.
class Watchdog {
 public:
  explicit Watchdog(const v1::Job& job) : job_(job) {}

  void Hear(int rank, const v1::Progress& progress);
  // The member's next trainer gets longer, since it must run its script from the top.
  void OnRestart(int rank);
  void Advance(absl::Duration elapsed);

  // The members that have been awaited for `timeout`.
  std::vector<int> Hung(absl::Duration timeout) const;
  v1::Progress ProgressOf(int rank) const;

 private:
  struct Trainer {
    v1::Progress progress;
    absl::Duration idle;
    // It lasts until the next request, since those who wait may be busy with a recovery at times.
    absl::Duration awaited;
    std::optional<int64_t> restarted_at;  // The job's steps then.
  };

  absl::Duration LongestWait() const;
  int64_t MostSteps() const;

  const v1::Job& job_;
  std::map<int, Trainer> trainers_;  // By rank.
  absl::Duration longest_wait_;      // Of any trainer, at the last Advance.
};

}  // namespace shardkeep
