#include "server/job_state.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/net/release.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// A job of which nothing is heard may be suspended, or be training on without the coordinator.
constexpr absl::Duration kLongestSuspension = absl::Hours(7 * 24);

bool IsTrainerEnd(v1::MemberState state) {
  return state == v1::MEMBER_STATE_FINISHED || state == v1::MEMBER_STATE_FAILED;
}

void Reopen(v1::Member& member, v1::MemberState state) {
  member.set_state(state);
  member.clear_reason();
  member.clear_ended_revision();
  member.clear_trainer_exited();
  member.clear_hung();
  member.clear_finished();
}

}  // namespace

absl::StatusOr<v1::Job> JobState::NewRecord(const std::string& name, int64_t world_size) {
  SK_RETURN_IF_ERROR(CheckName("a job's name", name));
  SK_RETURN_IF_ERROR(CheckRange("the world size", world_size, 1, kMaxMembers));
  v1::Job record;
  record.set_name(name);
  v1::Group& everyone = *record.add_groups();
  everyone.set_generation(1);
  for (int rank = 0; rank < world_size; ++rank) {
    record.add_members()->set_rank(rank);
    everyone.add_ranks(rank);
  }
  return record;
}

JobState::JobState(v1::Job record, absl::Duration lease)
    : record_(std::move(record)),
      lease_(lease),
      negotiations_(record_, revisions_),
      recovery_(record_, revisions_, negotiations_, lease) {}

v1::Job JobState::Describe() const {
  v1::Job job = record_;
  for (v1::Member& member : *job.mutable_members()) {
    *member.mutable_progress() = watchdog_.ProgressOf(member.rank());
  }
  return job;
}

bool JobState::over() const {
  const auto& members = record_.members();
  return std::none_of(members.begin(), members.end(), HasWorker) &&
         std::any_of(members.begin(), members.end(), HasEnded);
}

void JobState::Advance(absl::Duration elapsed) {
  leases_.Advance(elapsed);
  watchdog_.Advance(elapsed);
  ExpireLeases();
  FindHungTrainers();
  recovery_.Advance(elapsed);
}

void JobState::ExpireLeases() {
  const std::set<int> expired = leases_.Expired();
  if (expired.empty()) return;
  const absl::Duration patience = PatienceWith(leases_.Overdue());
  for (const int rank : expired) {
    if (leases_.AbsenceOf(rank) >= patience) {
      Expire(rank);
    } else if (!record_.members(rank).silent()) {
      record_.mutable_members(rank)->set_silent(true);
      revisions_.Touch();
    }
  }
  if (patience > absl::ZeroDuration()) leases_.Hold();
}

absl::Duration JobState::PatienceWith(const std::set<int>& ranks) const {
  const auto runs_a_model = [](const v1::Group& group) {
    return std::ranges::count(group.models(), v1::MODEL_PHASE_RUNNING, &v1::Model::phase) > 0;
  };
  if (recovery_.stopping() || std::ranges::none_of(record_.groups(), runs_a_model)) {
    return absl::ZeroDuration();
  }
  if (std::ranges::count_if(record_.members(), HasWorker) == std::ssize(ranks)) {
    return kLongestSuspension;
  }
  const auto is_replacement = [](const v1::Member& member) {
    return HasWorker(member) && (member.roster_state() == v1::ROSTER_STATE_SPARE ||
                                 member.roster_state() == v1::ROSTER_STATE_JOINING);
  };
  const bool replaced =
      std::ranges::count_if(record_.members(), is_replacement) >= std::ssize(ranks);
  const bool loses_state = record_.has_keeping() && FindLostShard(record_, ranks);
  return loses_state && !replaced ? recovery_.timeout() : absl::ZeroDuration();
}

void JobState::Expire(int rank) {
  End(rank, v1::MEMBER_STATE_LOST,
      absl::StrCat("rank ", rank, "'s worker is dead, frozen or cut off: it let its lease of ",
                   absl::FormatDuration(lease_), " run out"));
}

void JobState::GiveUpOnSilent() {
  for (const v1::Member& member : record_.members()) {
    if (member.silent()) Expire(member.rank());
  }
}

bool JobState::MayReplaceSilent(const v1::RegisterRequest& request) const {
  const int rank = request.caller().rank();
  if (rank < 0 || rank >= record_.members_size()) return false;
  const v1::Member& member = record_.members(rank);
  return member.silent() && member.has_worker() &&
         member.incarnation() != request.caller().incarnation();
}

void JobState::OnProbe(const v1::Probe& probe) {
  if (probe.rank() < 0 || probe.rank() >= record_.members_size()) return;
  const v1::Member& member = record_.members(probe.rank());
  if (member.incarnation() != probe.incarnation()) return;
  if (probe.result() == v1::Probe::RESULT_DEAD && member.silent()) Expire(probe.rank());
  // A recovery needs the member's own report, so there it does not help that a peer reaches it.
  if (probe.result() == v1::Probe::RESULT_ALIVE &&
      record_.keeping().phase() == v1::Keeping::PHASE_RUNNING) {
    leases_.Vouch(probe.rank());
  }
}

void JobState::FindHungTrainers() {
  if (!record_.has_keeping() || record_.keeping().phase() != v1::Keeping::PHASE_RUNNING) return;
  if (!std::ranges::none_of(record_.members(), &v1::Member::silent)) return;
  for (const int rank : watchdog_.Hung(recovery_.timeout())) {
    v1::Member& member = *record_.mutable_members(rank);
    if (member.hung()) continue;
    member.set_hung(true);
    member.set_reason(absl::StrCat("rank ", rank,
                                   "'s trainer hangs: the others have waited for it for ",
                                   absl::FormatDuration(recovery_.timeout()), " (--timeout)"));
    revisions_.Touch();
    if (member.launcher() == 0) recovery_.Stop(member.reason() + ".");
  }
}

absl::StatusOr<v1::ReportExitResponse> JobState::Apply(const v1::ReportExitRequest& request) {
  SK_RETURN_IF_ERROR(CheckSize("a request", request));
  SK_RETURN_IF_ERROR(CheckIndex("the rank", request.rank(), record_.members_size()));
  if (request.launcher() == 0) return Invalid("a launcher's id must not be zero.");
  if (!IsTrainerEnd(request.state()) && request.state() != v1::MEMBER_STATE_LOST) {
    return Invalid("an exit must be reported as finished, failed or lost.");
  }
  v1::ReportExitResponse response;
  SK_ASSIGN_OR_RETURN(const auto action, DecideOnExit(request));
  response.set_action(action);
  response.set_restart_epoch(record_.restart_epoch());
  if (action != v1::ReportExitResponse::ACTION_RESTART) return response;

  v1::Member& member = *record_.mutable_members(request.rank());
  if (!IsTrainerEnd(request.state())) {
    Reset(request.rank(), v1::MEMBER_STATE_STARTING, request.start_allowance_ms());
  } else if (HasWorker(member)) {
    Reopen(member, member.has_worker() ? v1::MEMBER_STATE_READY : v1::MEMBER_STATE_STARTING);
    member.clear_trainer_pid();
  }
  member.set_restart_epoch(record_.restart_epoch());
  watchdog_.OnRestart(request.rank());
  revisions_.Touch();
  return response;
}

absl::StatusOr<v1::ReportExitResponse::Action> JobState::DecideOnExit(
    const v1::ReportExitRequest& request) {
  using Response = v1::ReportExitResponse;
  const int rank = request.rank();
  v1::Member& member = *record_.mutable_members(rank);
  if (request.launcher() != member.launcher()) return Response::ACTION_DISMISS;
  const bool first_report = !member.trainer_exited();
  const bool of_trainer = IsTrainerEnd(request.state());
  End(rank, request.state(), request.reason());
  if (of_trainer) member.set_trainer_exited(true);
  const auto is_out = [&] {
    return member.roster_state() == v1::ROSTER_STATE_LEAVING ||
           member.roster_state() == v1::ROSTER_STATE_REMOVED;
  };
  if (is_out()) return Response::ACTION_DISMISS;
  const bool falls_back = record_.job_failure().falls_back();
  if (request.restart_epoch() != record_.restart_epoch()) {
    return record_.has_keeping() || falls_back ? Response::ACTION_RESTART : Response::ACTION_NONE;
  }
  if (request.state() == v1::MEMBER_STATE_FINISHED || member.finished() ||
      member.roster_state() != v1::ROSTER_STATE_ACTIVE) {
    return Response::ACTION_NONE;
  }
  if (falls_back && recovery_.FallBackAgain(request.reason())) return Response::ACTION_RESTART;
  if (!record_.has_keeping() || recovery_.HasDeparted(rank)) return Response::ACTION_NONE;
  if (of_trainer && first_report) recovery_.OnTrainerCrashed(rank, request.reason() + ".");
  if (!recovery_.settled()) return TimedOut("waiting for the survivors to report.");
  if (recovery_.Restart(rank)) return Response::ACTION_RESTART;
  return is_out() ? Response::ACTION_DISMISS : Response::ACTION_NONE;
}

absl::StatusOr<v1::RegisterResponse> JobState::Apply(const v1::RegisterRequest& request) {
  const v1::Caller& caller = request.caller();
  SK_RETURN_IF_ERROR(CheckSize("a request", request));
  // A job that has ever kept a model has a JobFailure record, and may have changed its size.
  if (!record_.has_job_failure()) SK_RETURN_IF_ERROR(CheckWorldSize(request.world_size()));
  if (caller.rank() == record_.members_size() && caller.incarnation() != 0 &&
      caller.rank() < kMaxMembers && record_.keeping().policy().elastic()) {
    AddSpare();
  }
  SK_RETURN_IF_ERROR(CheckIndex("the rank", caller.rank(), record_.members_size()));
  if (caller.incarnation() == 0) return Invalid("a worker's incarnation must not be zero.");

  const v1::Member& holder = record_.members(caller.rank());
  if (holder.incarnation() == caller.incarnation()) {
    SK_RETURN_IF_ERROR(CheckCaller(caller));
  } else if (HasWorker(holder) && holder.state() != v1::MEMBER_STATE_STARTING) {
    return absl::AlreadyExistsError(
        absl::StrCat("rank ", caller.rank(), " of job \"", record_.name(), "\" is held by process ",
                     holder.worker().pid(), " on ", holder.worker().hostname(),
                     ". Choose another rank or job, or wait for that worker's lease to run out."));
  } else {
    v1::Member& member = Reset(caller.rank(), v1::MEMBER_STATE_READY);
    member.set_incarnation(caller.incarnation());
    *member.mutable_worker() = request.worker();
    if (record_.has_keeping() || caller.rank() == 0) revisions_.Touch();
  }
  v1::RegisterResponse response;
  *response.mutable_release() = OwnRelease();
  response.set_lease_ms(absl::ToInt64Milliseconds(lease_));
  *response.mutable_job() = recovery_.ViewFor(caller.rank());
  return response;
}

absl::StatusOr<v1::HeartbeatResponse> JobState::Apply(const v1::HeartbeatRequest& request) {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  SK_RETURN_IF_ERROR(CheckRange("the number of probes", request.probes_size(), 0, kMaxMembers));
  const int rank = request.caller().rank();
  leases_.Renew(rank);
  watchdog_.Hear(rank, request.progress());
  if (!record_.has_trained() && record_.has_keeping() && request.progress().steps() > 0) {
    record_.set_has_trained(true);
    revisions_.TouchQuietly();
  }
  if (record_.members(rank).silent()) {
    record_.mutable_members(rank)->clear_silent();
    revisions_.TouchQuietly();
  }
  for (const v1::Probe& probe : request.probes()) OnProbe(probe);
  return ViewFor(request);
}

absl::StatusOr<v1::HeartbeatResponse> JobState::ViewFor(const v1::HeartbeatRequest& request) const {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  SK_RETURN_IF_ERROR(CheckRange("the number of models", request.model_ids_size(), 0, kMaxGroups));
  v1::HeartbeatResponse response;
  response.set_revision(record_.revision());
  *response.mutable_job() = recovery_.ViewFor(request.caller().rank());
  leases_.AddProbes(request.caller().rank(), *response.mutable_job());
  for (const uint64_t id : request.model_ids()) {
    *response.add_models() = negotiations_.ViewFor(id, request.caller().rank());
  }
  return response;
}

bool JobState::IsOutdated(const v1::HeartbeatRequest& request) {
  const auto& asked = request.model_ids();
  return std::ranges::any_of(negotiations_.StartedModelsOf(request.caller().rank()),
                             [&](uint64_t id) { return std::ranges::count(asked, id) == 0; });
}

absl::StatusOr<v1::ReportResponse> JobState::Apply(const v1::ReportRequest& request) {
  SK_RETURN_IF_ERROR(CheckSize("a request", request));
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  const int rank = request.caller().rank();
  v1::ReportResponse response;
  if (request.has_leave()) {
    if (recovery_.OnLeave(rank, request.leave())) negotiations_.Leave(rank, request.leave());
  } else if (request.has_stop()) {
    recovery_.OnStop(rank, request.stop());
  } else if (request.has_fault()) {
    *response.mutable_cause() = negotiations_.Fault(rank, request.fault());
  } else {
    SK_RETURN_IF_ERROR(Change(rank, request.change()));
  }
  recovery_.CheckModel();
  return response;
}

absl::StatusOr<v1::OfferModelResponse> JobState::Apply(const v1::OfferModelRequest& request) {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  if (record_.has_keeping() && !request.spec().reshard_channel()) {
    SK_RETURN_IF_ERROR(Validate(FromProto(request.spec())));
    recovery_.OnOtherModel(request.spec().name());
  }
  return negotiations_.Offer(request);
}

absl::StatusOr<v1::AnswerPlanResponse> JobState::Apply(const v1::AnswerPlanRequest& request) {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  return negotiations_.Answer(request);
}

absl::StatusOr<v1::PutRendezvousResponse> JobState::Apply(const v1::PutRendezvousRequest& request) {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  return negotiations_.Put(request);
}

absl::StatusOr<v1::GetRendezvousResponse> JobState::Apply(const v1::GetRendezvousRequest& request) {
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  return negotiations_.Get(request);
}

absl::StatusOr<v1::RecoverResponse> JobState::Apply(const v1::RecoverRequest& request) {
  SK_RETURN_IF_ERROR(CheckSize("a request", request));
  SK_RETURN_IF_ERROR(CheckCaller(request.caller()));
  return recovery_.Recover(request);
}

absl::StatusOr<v1::DrainResponse> JobState::Apply(const v1::DrainRequest& request) {
  SK_RETURN_IF_ERROR(recovery_.Drain(request));
  return v1::DrainResponse();
}

absl::Status JobState::CheckSize(absl::string_view what, const google::protobuf::Message& message) {
  return CheckRange(absl::StrCat("the size of ", what),
                    static_cast<int64_t>(message.ByteSizeLong()), 0, 2 * int64_t{kMaxTextBytes});
}

absl::Status JobState::CheckWorldSize(int64_t world_size) const {
  if (world_size == record_.members_size()) return absl::OkStatus();
  return Invalid("job \"", record_.name(), "\" has ", record_.members_size(), " members, not ",
                 world_size, ". Give all its members the same size, or choose another job name.");
}

absl::Status JobState::CheckCaller(const v1::Caller& caller) const {
  SK_RETURN_IF_ERROR(CheckIndex("the rank", caller.rank(), record_.members_size()));
  const v1::Member& member = record_.members(caller.rank());
  const bool known = caller.incarnation() != 0 && caller.incarnation() == member.incarnation();
  if (known && HasWorker(member)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      known ? member.reason()
            : absl::StrCat("this worker does not hold rank ", caller.rank(), "; register first"));
}

absl::Status JobState::Change(int rank, const v1::ReportRequest::Change& change) {
  if (change.state() == v1::MEMBER_STATE_TRAINING) {
    AttachTrainer(rank, change.trainer_pid());
  } else if (IsTrainerEnd(change.state()) || change.state() == v1::MEMBER_STATE_STOPPED) {
    // The launcher may have reported this exit already, and be starting the next trainer.
    const bool late = record_.members(rank).state() == v1::MEMBER_STATE_READY &&
                      record_.has_job_failure() && IsTrainerEnd(change.state());
    if (!late) End(rank, change.state(), change.reason());
  } else {
    return Invalid("a report must hold a leave, a stop, a fault or a change of state.");
  }
  return absl::OkStatus();
}

void JobState::AttachTrainer(int rank, int pid) {
  auto& members = *record_.mutable_members();
  const auto is_training = [](const v1::Member& member) {
    return member.state() == v1::MEMBER_STATE_TRAINING;
  };
  // Daemons outlive trainers. The first trainer of another run must wait for its peers, and not
  // mistake the last run's exits for exits of this one.
  if (HasEnded(members[rank]) && !record_.has_keeping() &&
      std::none_of(members.begin(), members.end(), is_training)) {
    for (v1::Member& member : members) {
      if (IsTrainerEnd(member.state())) Reopen(member, v1::MEMBER_STATE_READY);
    }
  }
  Reopen(members[rank], v1::MEMBER_STATE_TRAINING);
  members[rank].set_trainer_pid(pid);
  recovery_.OnTrainerAttached(rank);
  revisions_.TouchQuietly();
}

v1::Member& JobState::Reset(int rank, v1::MemberState state, int64_t allowance_ms) {
  v1::Member& member = *record_.mutable_members(rank);
  Reopen(member, state);
  member.clear_incarnation();
  member.clear_worker();
  member.clear_trainer_pid();
  member.clear_silent();
  leases_.Renew(rank, absl::Milliseconds(std::max<int64_t>(allowance_ms, 0)));
  revisions_.TouchQuietly();
  return member;
}

void JobState::End(int rank, v1::MemberState state, absl::string_view reason) {
  v1::Member& member = *record_.mutable_members(rank);
  if (!HasWorker(member)) return;
  if (member.trainer_exited() && IsTrainerEnd(state)) return;
  revisions_.Touch();
  if (!HasEnded(member)) member.set_ended_revision(record_.revision());
  member.set_state(state);
  member.set_reason(std::string(reason));
  if (IsTrainerEnd(state)) {
    member.set_finished(state == v1::MEMBER_STATE_FINISHED);
    negotiations_.OnTrainerEnded(rank);
    return;
  }
  member.clear_silent();
  if (record_.has_keeping()) recovery_.OnWorkerEnded(rank);
  // That may have ended the keeping.
  record_.has_keeping() ? negotiations_.FailReshardChannelsOf(rank)
                        : negotiations_.OnWorkerEnded(rank);
}

}  // namespace shardkeep
