#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/clock.h"
#include "common/credentials.h"
#include "server/job_state.h"
#include "server/job_store.h"

namespace shardkeep {

// Gives every JobState what it lacks: a lock, a clock, a disk, and a way to wait. Thread-safe.
class Coordinator {
 public:
  // How long a call may wait for other members.
  struct Wait {
    Deadline deadline;
    std::function<bool()> abandoned;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(const std::string& state_path,
                                                           absl::Duration lease);
  Coordinator(JobStore store, std::vector<v1::Job> records, absl::Duration lease);
  ~Coordinator();

  // Applies any request that JobState takes, to the job of this name. A job that is absent or over
  // is made afresh if `world_size` is given.
  template <typename Request>
  auto Handle(const std::string& job, const Request& request, const Wait& wait,
              std::optional<int64_t> world_size = std::nullopt) {
    decltype(std::declval<JobState&>().Apply(request)) response;
    const auto apply = [&](JobState& state) { return (response = state.Apply(request)).status(); };
    if (absl::Status status = Run(job, world_size, wait, apply); !status.ok()) response = status;
    return response;
  }

  absl::StatusOr<v1::JoinNodeResponse> JoinNode(const v1::JoinNodeRequest& request,
                                                const Wait& wait);
  absl::StatusOr<v1::HeartbeatResponse> Heartbeat(const v1::HeartbeatRequest& request,
                                                  const Wait& wait);
  absl::StatusOr<v1::PutRendezvousResponse> PutRendezvous(const v1::PutRendezvousRequest& request,
                                                          const Wait& wait);
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request,
                                                  const Scope& scope = {});

 private:
  struct Entry {
    Entry(v1::Job record, absl::Duration lease) : stored(record), state(std::move(record), lease) {}

    v1::Job stored;
    JobState state;
    std::deque<v1::Event> events;
  };

  absl::Status Run(const std::string& job, std::optional<int64_t> world_size, const Wait& wait,
                   const std::function<absl::Status(JobState&)>& event);
  absl::StatusOr<Entry*> Find(const std::string& job, std::optional<int64_t> world_size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MakeRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Stores a changed record, and only then wakes the calls that wait for a change.
  absl::Status Publish(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void KeepTime();

  const absl::Duration lease_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  JobStore store_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::unique_ptr<Entry>> jobs_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Notification stopping_;
  std::thread timekeeper_;
};

}  // namespace shardkeep
