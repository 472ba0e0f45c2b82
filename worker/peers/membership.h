#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/base/clock.h"
#include "common/base/ids.h"
#include "common/net/coordinator_client.h"

namespace shardkeep {

// A worker's standing with the coordinator: its registration, its lease, and what the two tell each
// other. The coordinator may be away for any time; only negotiation needs it. Thread-safe.
class Membership {
 public:
  // Called on the heartbeat's thread, so none may block for long.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual std::vector<ModelId> HeldModels() = 0;
    virtual void OnView(const v1::HeartbeatResponse& news) = 0;
    // The lease ran out. The worker must drop all that it holds, and then registers afresh.
    virtual void OnEvicted(const absl::Status& reason) = 0;
  };

  // Fills in the incarnation of `registration`.
  static absl::StatusOr<std::unique_ptr<Membership>> Join(const Address& coordinator,
                                                          const Credentials& credentials,
                                                          v1::RegisterRequest registration,
                                                          const CallOptions& timeout,
                                                          Observer& observer);
  ~Membership() { Resign(); }

  // Tells the coordinator that the worker has stopped, and ends the heartbeat. Not thread-safe.
  void Resign();

  absl::Duration lease() const { return lease_; }

  // As last heard.
  v1::JobView job_view() const;
  // These two ask once, briefly.
  absl::StatusOr<v1::Job> FetchJob() const;
  absl::Status AskToLeave() const;

  // Calls the coordinator in this worker's name, after all earlier reports. `check` may end the
  // wait, and so does a coordinator that has been away for several leases.
  template <typename Request>
  auto Call(Request request, absl::Duration timeout, const std::function<absl::Status()>& check) {
    *request.mutable_caller() = caller();
    return client_.Call(request, {timeout, [&] { return BeforeCall(check()); }});
  }

  // Tries at once, and again with each heartbeat, until the coordinator has heard.
  void Report(v1::ReportRequest report);
  // Reports a model's failure, and returns its first cause: what this worker saw may only be the
  // consequence of another's.
  absl::Status Blame(OfferId offer_id, const absl::Status& seen);

 private:
  Membership(const Address& coordinator, const Credentials& credentials,
             v1::RegisterRequest registration, Observer& observer);

  v1::Caller caller() const;
  absl::Status Register(const CallOptions& timeout);
  absl::Status BeforeCall(const absl::Status& checked);
  void DeliverReports();
  void KeepLease();
  // Takes the last heartbeat, and leaves the next.
  absl::Status Beat(v1::HeartbeatRequest& request);

  const std::string address_;
  const CoordinatorClient client_;
  Observer& observer_;
  absl::Duration lease_;

  mutable absl::Mutex mutex_;
  v1::RegisterRequest registration_ ABSL_GUARDED_BY(mutex_);
  v1::JobView job_view_ ABSL_GUARDED_BY(mutex_);
  int64_t last_contact_ns_ ABSL_GUARDED_BY(mutex_) = NowNs();
  absl::Mutex reports_mutex_;
  std::deque<v1::ReportRequest> reports_ ABSL_GUARDED_BY(reports_mutex_);

  absl::Notification stopping_;
  std::thread heartbeat_;
};

}  // namespace shardkeep
