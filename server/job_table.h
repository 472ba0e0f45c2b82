#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/net/credentials.h"
#include "server/job_state.h"
#include "server/job_store.h"

namespace shardkeep {

// Holds a coordinator's jobs, and keeps their copies in the database up to date. Not thread-safe.
class JobTable {
 public:
  JobTable(JobStore store, std::vector<v1::Job> records, absl::Duration lease);

  // If `world_size` is given, a job that is absent or over is created with that many members.
  absl::StatusOr<JobState*> Find(const std::string& job,
                                 std::optional<int64_t> world_size = std::nullopt);
  // Removes the job if no member has joined it, so that a refused request leaves no trace.
  void ForgetIfUntouched(const std::string& job);
  // Stores the jobs first, so that it reports nothing that a restart could undo.
  absl::StatusOr<v1::GetStatusResponse> Status(const v1::GetStatusRequest& request,
                                               const Scope& scope);
  // Advances the time of all jobs, and stores them.
  void Advance(absl::Duration elapsed);

  bool IsStored(const std::string& job) const;
  absl::Status Store(const std::string& job);
  // Stores and returns the jobs whose wake_revision() has risen since the last call.
  std::set<std::string> TakeChanged();

 private:
  struct Entry {
    Entry(v1::Job record, absl::Duration lease) : stored(record), state(std::move(record), lease) {}

    bool is_stored() const { return stored.revision() == state.record().revision(); }

    v1::Job stored;
    JobState state;
    uint64_t announced = state.wake_revision();
    std::deque<v1::Event> events;
  };

  absl::Status Store(Entry& entry);
  absl::Status MakeRoom();

  const absl::Duration lease_;
  JobStore store_;
  std::map<std::string, std::unique_ptr<Entry>> jobs_;
  uint64_t last_serial_ = 0;
};

}  // namespace shardkeep
