#include "common/sharding/wire.h"
#include "server/events.h"
#include "server/job_state.h"
#include "server/metrics.h"
#include "tests/fuzz/source.h"
#include "tests/fuzz/targets.h"

namespace shardkeep {
namespace {

constexpr int kMembers = 2;
constexpr absl::Duration kLease = absl::Seconds(10);
constexpr int kMostRequests = 40;

// Makes the request that a well-behaved member would, and lets the source alter it.
class Job {
 public:
  enum Kind {
    kJoin,
    kRegister,
    kOffer,
    kAnswer,
    kKeep,
    kReportCommit,
    kReady,
    kExit,
    kHeartbeat,
    kReport,
    kPut,
    kGet,
    kDrain,
    kWait,
    kRestart,
    kKinds
  };

  Job() { state_.emplace(JobState::NewRecord("job", kMembers).value(), kLease); }

  const v1::Job& record() const { return state_->record(); }

  bool Do(int kind, int rank, Source& source) {
    rank_ = rank;
    if (kind == kJoin) return Apply(Join(), source);
    if (kind == kRegister) return Apply(Register(), source);
    if (kind == kOffer) return Apply(Offer(), source);
    if (kind == kAnswer) return Apply(New<v1::AnswerPlanRequest>(), source);
    if (kind == kKeep || kind == kReportCommit || kind == kReady)
      return Apply(Recover(kind), source);
    if (kind == kExit) return Apply(Exit(), source);
    if (kind == kHeartbeat) return Apply(New<v1::HeartbeatRequest>(), source);
    if (kind == kReport) return Apply(New<v1::ReportRequest>(), source);
    if (kind == kPut) return Apply(New<v1::PutRendezvousRequest>(), source);
    if (kind == kGet) return Apply(New<v1::GetRendezvousRequest>(), source);
    if (kind == kDrain) return Apply(New<v1::DrainRequest>(), source);
    if (kind == kWait) state_->Advance(kLease / 2);
    if (kind == kRestart) state_.emplace(v1::Job(record()), kLease);
    return false;
  }

 private:
  template <typename Request>
  bool Apply(Request request, Source& source) {
    source.Alter(request);
    return state_->Apply(request).ok();
  }

  template <typename Request>
  Request New() const {
    Request request;
    if constexpr (requires { request.caller(); }) {
      request.mutable_caller()->set_rank(rank_);
      request.mutable_caller()->set_incarnation(rank_ + 1);
    }
    if constexpr (requires { request.launcher(); }) request.set_launcher(rank_ + 1);
    if constexpr (requires { request.offer_id(); }) request.set_offer_id(1);
    if constexpr (requires { request.model(); }) {
      for (const v1::Model& model : record().groups(0).models()) {
        request.mutable_model()->set_id(model.id());
        request.mutable_model()->set_generation(model.generation());
      }
    }
    return request;
  }

  v1::JoinNodeRequest Join() const {
    auto request = New<v1::JoinNodeRequest>();
    request.set_nodes(kMembers);
    request.set_members_per_node(1);
    return request;
  }

  v1::ReportExitRequest Exit() const {
    auto request = New<v1::ReportExitRequest>();
    request.set_rank(rank_);
    request.set_state(v1::MEMBER_STATE_FAILED);
    return request;
  }

  v1::RegisterRequest Register() const {
    auto request = New<v1::RegisterRequest>();
    request.set_world_size(kMembers);
    request.mutable_worker()->add_transports(v1::TRANSPORT_GLOO);
    return request;
  }

  v1::OfferModelRequest Offer() const {
    auto request = New<v1::OfferModelRequest>();
    for (int rank = 0; rank < kMembers; ++rank) request.add_group(rank);
    *request.mutable_spec() = ToProto(ModelSpec{.tensors = {{"w", {100}}}});
    return request;
  }

  v1::RecoverRequest Recover(int kind) const {
    auto request = New<v1::RecoverRequest>();
    if (kind == kReportCommit) request.mutable_commit_report()->set_joins(true);
    if (kind == kReady) request.mutable_ready();
    if (kind != kKeep) return request;
    request.mutable_fault()->set_planned(true);
    request.mutable_fault()->mutable_policy()->set_replicas(1);
    request.mutable_fault()->mutable_policy()->set_elastic(true);
    return request;
  }

  std::optional<JobState> state_;
  int rank_ = 0;
};

}  // namespace

bool FuzzCoordinator(std::span<const uint8_t> input) {
  Source source(input);
  Job job;
  // The first kinds, in their order, are a job's life up to a running kept model.
  Source unaltered({});
  const int first = source.Below(2) == 0 ? Job::kJoin : Job::kRegister;  // Launchers are optional.
  for (int kind = first, end = source.Below(Job::kExit + 1); kind < end; ++kind) {
    for (int rank = 0; rank < kMembers; ++rank) job.Do(kind, rank, unaltered);
  }
  bool accepted = false;
  for (int count = 0; count < kMostRequests && !source.empty(); ++count) {
    const v1::Job before = job.record();
    const int kind = source.Below(Job::kKinds);
    accepted = job.Do(kind, source.Below(kMembers + 1), source) || accepted;
    if (job.record().revision() == before.revision()) continue;
    EventsBetween(before, job.record());
    v1::GetStatusResponse status;
    *status.add_jobs() = job.record();
    MetricsText(status, 0);
    TargetsJson(status);
  }
  return accepted;
}

}  // namespace shardkeep
