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
//
// No call returns before the state that it has seen is stored. The disk is written without the
// lock, so the changes that come meanwhile share the next write.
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

    bool is_stored() const { return stored.revision() == state.record().revision(); }

    v1::Job stored;
    JobState state;
    uint64_t announced = state.latest_news();
    bool storing = false;
    std::deque<v1::Event> events;
  };

  // Applies `event`, and again whenever there is news, for as long as it is waiting.
  absl::Status Run(const std::string& job, std::optional<int64_t> world_size, const Wait& wait,
                   const std::function<absl::Status(JobState&)>& event);
  // Returns false if the caller has gone. These three may release the lock for a time.
  bool AwaitNews(uint64_t heard, const Wait& wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Entry>> Find(const std::string& job,
                                              std::optional<int64_t> world_size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Stores the record as it is now, or a later one, and only then wakes those that wait for news.
  absl::Status Publish(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Save(const v1::Job& record) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status MakeRoom() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Announce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<std::shared_ptr<Entry>> Entries() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void KeepTime();

  const absl::Duration lease_;
  absl::Mutex mutex_;
  absl::CondVar news_;
  uint64_t announcements_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::CondVar saved_;
  absl::Mutex store_mutex_ ABSL_ACQUIRED_AFTER(mutex_);
  JobStore store_ ABSL_GUARDED_BY(store_mutex_);
  std::map<std::string, std::shared_ptr<Entry>> jobs_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Notification stopping_;
  std::thread timekeeper_;
};

}  // namespace shardkeep
