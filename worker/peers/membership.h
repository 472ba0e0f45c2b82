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

// A worker's connection to the coordinator: its registration, its lease and its reports. The
// coordinator may be down for any time, since only negotiations need it. Thread-safe.
class Membership {
 public:
  // The methods are called on the heartbeat's thread, so none may block for long.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual std::vector<ModelId> HeldModels() = 0;
    virtual void OnView(const v1::HeartbeatResponse& view) = 0;
    virtual v1::Progress progress() const { return {}; }
    // The coordinator has evicted this worker, or with NOT_FOUND knows nothing of its job. Returns
    // whether the worker has let go of all its models, and may register afresh. Until it has, the
    // call is repeated.
    virtual bool OnDisowned(const absl::Status& reason) = 0;
  };

  // Registers the worker under a new incarnation number, and starts the heartbeat.
  static absl::StatusOr<std::unique_ptr<Membership>> Join(const Address& coordinator,
                                                          const Credentials& credentials,
                                                          v1::RegisterRequest registration,
                                                          const CallOptions& call,
                                                          Observer& observer);
  ~Membership() { Deregister(); }

  // Tells the coordinator that the worker has stopped, and ends the heartbeat. Not thread-safe.
  void Deregister();

  absl::Duration lease() const { return lease_; }
  v1::Caller caller() const;
  // Whether the coordinator has answered a heartbeat within the last lease.
  bool in_touch() const;

  // Returns what the coordinator last said about the job.
  v1::JobView job_view() const;
  // These two make one call with a short timeout.
  absl::StatusOr<v1::Job> FetchJob() const;
  absl::Status AskToLeave() const;

  // Calls the coordinator in this worker's name, after all earlier reports. The wait ends if
  // `check` fails, or if the coordinator has been unreachable for several leases.
  template <typename Request>
  auto Call(Request request, absl::Duration timeout, const std::function<absl::Status()>& check) {
    *request.mutable_caller() = caller();
    return client_.Call(request, {timeout, [&] { return BeforeCall(check()); }});
  }

  // Sends the report now, and again with each heartbeat until the coordinator has it.
  void Report(v1::ReportRequest report);
  // Reports a model's failure, and returns its root cause, which may be another worker's failure.
  absl::Status ReportFault(OfferId offer_id, const absl::Status& seen);

 private:
  Membership(const Address& coordinator, const Credentials& credentials,
             v1::RegisterRequest registration, Observer& observer);

  absl::Status Register(const CallOptions& call);
  absl::Status BeforeCall(const absl::Status& checked);
  void DeliverReports();
  void KeepLease();
  // Sends one heartbeat. `request` carries state from each heartbeat to the next.
  absl::Status Beat(v1::HeartbeatRequest& request);
  v1::Probe::Result Probe(const std::string& address) const;

  const std::string address_;
  const Credentials credentials_;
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
