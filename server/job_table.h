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

// A coordinator's jobs, and how much of each is on its disk. Not thread-safe.
class JobTable {
 public:
  JobTable(JobStore store, std::vector<v1::Job> records, absl::Duration lease);

  // A job that is absent or over is made afresh if `world_size` is given.
  absl::StatusOr<JobState*> Find(const std::string& job,
                                 std::optional<int64_t> world_size = std::nullopt);
  // A job that no member has joined leaves no trace.
  void ForgetIfUntouched(const std::string& job);
  // Tells only of what is stored.
  absl::StatusOr<v1::GetStatusResponse> Status(const v1::GetStatusRequest& request,
                                               const Scope& scope);
  // Passes time for all jobs, and stores them.
  void Advance(absl::Duration elapsed);

  bool IsStored(const std::string& job) const;
  absl::Status Store(const std::string& job);
  // Stores and names the jobs that have had news since they were last named.
  std::set<std::string> TakeNews();

 private:
  struct Entry {
    Entry(v1::Job record, absl::Duration lease) : stored(record), state(std::move(record), lease) {}

    bool is_stored() const { return stored.revision() == state.record().revision(); }

    v1::Job stored;
    JobState state;
    uint64_t announced = state.latest_news();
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
