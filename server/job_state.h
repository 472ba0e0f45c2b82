#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/leases.h"
#include "server/negotiations.h"
#include "server/recovery.h"
#include "server/watchdog.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// Makes all the decisions about one job, without gRPC, disk, clock or thread. Events go in, and
// their effect is a new record(), which must be stored before any caller is answered.
//
// An event that depends on other members fails with DEADLINE_EXCEEDED, saying what it is "waiting
// for". It does no harm to apply such an event again, which is how its caller waits.
class JobState {
 public:
  // A record in which every member is absent.
  static absl::StatusOr<v1::Job> NewRecord(const std::string& name, int64_t world_size);

  // Grants a fresh lease to every worker in `record`.
  JobState(v1::Job record, absl::Duration lease);
  JobState(const JobState&) = delete;
  JobState& operator=(const JobState&) = delete;

  const v1::Job& record() const { return record_; }
  // Returns the record, with each member's progress.
  v1::Job Describe() const;
  // The last revision that may have ended a wait, or changed the answer to a heartbeat.
  uint64_t wake_revision() const { return revisions_.wake_revision(); }
  // Returns the answer to a heartbeat, without renewing the lease.
  absl::StatusOr<v1::HeartbeatResponse> ViewFor(const v1::HeartbeatRequest& request) const;
  // Whether the caller has opened a model that this heartbeat omits, and should send a new one.
  bool IsOutdated(const v1::HeartbeatRequest& request);
  // Whether the job has had workers and has none now, so that its name can be used again.
  bool over() const;
  // Whether a launcher of that run may join this job, or take its name once it is over.
  absl::Status CheckRun(const v1::JoinNodeRequest& request) const;
  // Whether this job has trained and is over, and the launcher starts the same run again.
  bool IsRetriedBy(const v1::JoinNodeRequest& request) const;
  // Says that this job replaces an earlier start of the same run, which has trained.
  void ContinueRun(const std::string& run_id);

  // Lets time pass, in which leases may run out and trainers be found to hang.
  void Advance(absl::Duration elapsed);
  // Declares the silent members lost, since a new process has come for their places.
  void GiveUpOnSilent();
  // Whether this launcher is such a process. While any member is heard, it must belong to the job.
  bool MayReplaceSilent(const v1::JoinNodeRequest& request) const;
  // Whether this worker is one. A worker that a launcher has announced replaces nobody.
  bool MayReplaceSilent(const v1::RegisterRequest& request) const;

  absl::StatusOr<v1::JoinNodeResponse> Apply(const v1::JoinNodeRequest& request);
  absl::StatusOr<v1::ReportExitResponse> Apply(const v1::ReportExitRequest& request);
  absl::StatusOr<v1::RegisterResponse> Apply(const v1::RegisterRequest& request);
  absl::StatusOr<v1::HeartbeatResponse> Apply(const v1::HeartbeatRequest& request);
  absl::StatusOr<v1::ReportResponse> Apply(const v1::ReportRequest& request);
  absl::StatusOr<v1::OfferModelResponse> Apply(const v1::OfferModelRequest& request);
  absl::StatusOr<v1::AnswerPlanResponse> Apply(const v1::AnswerPlanRequest& request);
  absl::StatusOr<v1::PutRendezvousResponse> Apply(const v1::PutRendezvousRequest& request);
  absl::StatusOr<v1::GetRendezvousResponse> Apply(const v1::GetRendezvousRequest& request);
  absl::StatusOr<v1::RecoverResponse> Apply(const v1::RecoverRequest& request);
  absl::StatusOr<v1::DrainResponse> Apply(const v1::DrainRequest& request);

 private:
  // These choose a launcher's ranks in a job that is starting, and in one that is running.
  absl::StatusOr<std::vector<int>> RanksOfNode(const v1::JoinNodeRequest& request);
  absl::StatusOr<std::vector<int>> RanksOfLatecomer(int count);
  int AddSpare();
  void ExpireLeases();
  // How long to wait for members that have fallen silent together. It is zero if no state would be
  // lost with them.
  absl::Duration PatienceWith(const std::set<int>& ranks) const;
  void Expire(int rank);
  void OnProbe(const v1::Probe& probe);
  void FindHungTrainers();
  absl::StatusOr<v1::ReportExitResponse::Action> DecideOnExit(const v1::ReportExitRequest& request);
  static absl::Status CheckSize(absl::string_view what, const google::protobuf::Message& message);
  absl::Status CheckWorldSize(int64_t world_size) const;
  absl::Status CheckCaller(const v1::Caller& caller) const;
  absl::Status Change(int rank, const v1::ReportRequest::Change& change);
  void AttachTrainer(int rank, int pid);
  // Starts a member afresh in `state`, with a full lease plus `allowance_ms`. It wakes no call.
  v1::Member& Reset(int rank, v1::MemberState state, int64_t allowance_ms = 0);
  void End(int rank, v1::MemberState state, absl::string_view reason);

  v1::Job record_;
  Revisions revisions_{record_};
  const absl::Duration lease_;
  Leases leases_{record_, lease_};
  Watchdog watchdog_{record_};
  Negotiations negotiations_;
  Recovery recovery_;
};

}  // namespace shardkeep
