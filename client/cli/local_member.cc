#include "client/cli/local_member.h"

#include <algorithm>
#include <csignal>

#include "client/cli/say.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

// A trainer that has raised an exception takes a moment to exit, and a frozen one never does.
constexpr absl::Duration kExitTimeout = absl::Seconds(3);

}  // namespace

absl::Status LocalMember::StartWorker() {
  worker_reported_ = false;
  if (launching_.embedded) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(worker, launching_.StartWorker(rank_, local_));
  return absl::OkStatus();
}

absl::StatusOr<bool> LocalMember::Reconcile(const v1::Job& job, bool stale) {
  if (phase_ == Phase::kGone || rank_ >= job.members_size()) return false;
  const v1::Member& member = job.members(rank_);
  if (member.launcher() == launching_.id && member.has_worker()) {
    peer_address_ = member.worker().peer_address();
  }
  drained_ =
      (drained_ || member.roster_state() == v1::ROSTER_STATE_LEAVING) && member.dismissal().empty();
  if (StopsJob(job)) return false;
  const bool saving = job.keeping().phase() == v1::Keeping::PHASE_STOPPING;
  if (!stale && !saving && Recovers(job) && phase_ != Phase::kLeaving) {
    KillLostOrFailed(member);
    KillHung(member);
  }

  if (const auto report = NextReport(job)) {
    auto response = stale ? Unavailable() : launching_.client->Call(*report, ShortCall());
    // Only a process that may have to be restarted waits for the coordinator.
    const bool finished = trainer && !trainer->running() && trainer->exit_code() == 0;
    if (!response.ok() && Recovers(job) && !(finished && stale)) return false;
    // A job that cannot recover can do without the report, since the member's lease will expire.
    SK_RETURN_IF_ERROR(ApplyResponse(response.value_or(v1::ReportExitResponse()), *report));
    return true;
  }
  const bool out =
      member.roster_state() == v1::ROSTER_STATE_REMOVED || member.launcher() != launching_.id;
  if (out && !stale && phase_ != Phase::kEnded) {
    phase_ = Phase::kLeaving;
    Leave(member);
  } else if (phase_ == Phase::kLeaving && !stale &&
             member.roster_state() == v1::ROSTER_STATE_ACTIVE) {
    trainer_reported_ = drained_ = false;  // The drain has been cancelled.
    phase_ = Phase::kRunning;
  } else if (phase_ == Phase::kWaiting && MayStartTrainer(job)) {
    SK_ASSIGN_OR_RETURN(trainer, launching_.StartTrainer(rank_, local_, job));
    trainer_reported_ = false;
    phase_ = Phase::kRunning;
  }
  return false;
}

// Trainers that restart together must not rendezvous with a predecessor, and need their new ranks.
bool LocalMember::MayStartTrainer(const v1::Job& job) const {
  const v1::Keeping& keeping = job.keeping();
  if (keeping.policy().joint() &&
      (keeping.phase() != v1::Keeping::PHASE_RUNNING || !PlaceOf(keeping.layout(), rank_))) {
    return false;
  }
  return job.restart_epoch() == restart_epoch_ && keeping.stop_reason().empty() &&
         std::ranges::all_of(RosterOf(job), [&](int rank) {
           return job.members(rank).restart_epoch() == restart_epoch_;
         });
}

void LocalMember::KillLostOrFailed(const v1::Member& member) {
  std::optional<Child>& host = launching_.embedded ? trainer : worker;
  if (member.state() == v1::MEMBER_STATE_LOST && host && host->running() &&
      member.launcher() == launching_.id) {
    Say(member.reason() + ".");
    host->Kill();
  }
  // An embedded trainer that has failed stays until its worker's shards are safe.
  const bool lingers = member.state() == v1::MEMBER_STATE_FAILED && trainer && trainer->running() &&
                       !launching_.embedded;
  if (!lingers) exit_deadline_.reset();
  if (lingers && !exit_deadline_) exit_deadline_.emplace(kExitTimeout);
  if (lingers && exit_deadline_->passed()) trainer->Kill();
}

void LocalMember::KillHung(const v1::Member& member) {
  if (!member.hung() || !trainer || !trainer->running()) return dump_deadline_.reset();
  if (!dump_deadline_) {
    Say(member.reason() + ". Its stacks follow.");
    trainer->Signal(DumpStacksSignal());
    dump_deadline_.emplace(absl::Milliseconds(500));
  }
  if (!dump_deadline_->passed()) return;
  if (launching_.embedded) {
    const auto response = Stop(v1::StopRequest::TARGET_WORKER, member.reason() + ".");
    if (response.ok() && response->phase() != v1::StopResponse::PHASE_ENDED) return;
  }
  trainer->Kill();
}

bool LocalMember::StopsJob(const v1::Job& job) {
  // A job that has ever kept a model has a JobFailure record.
  if (!trainer || trainer->running() || trainer_reported_ || !job.has_job_failure()) return false;
  if (trainer->exit_code() == kTerminated && !drained_) drained_ = launching_.Drain({rank_});
  const int signal = trainer->exit_code() - kSignalledBase;
  if (!drained_ && std::ranges::count(kStopSignals, signal) > 0) stop_signal_ = signal;
  return stop_signal_ != 0;
}

absl::StatusOr<v1::StopResponse> LocalMember::Stop(v1::StopRequest::Target target,
                                                   const std::string& reason) const {
  const std::optional<Child>& host = launching_.embedded ? trainer : worker;
  if (!host || !host->running() || peer_address_.empty()) return Unavailable("it has no worker.");
  v1::StopRequest request;
  request.set_job(launching_.options.job);
  request.set_target(target);
  request.set_reason(reason);
  return launching_.workers->Call(peer_address_, request, kStopCallTimeout);
}

std::optional<v1::ReportExitRequest> LocalMember::NextReport(const v1::Job& job) {
  const v1::Member& member = job.members(rank_);
  const bool outdated = job.restart_epoch() > restart_epoch_ && Recovers(job) &&
                        phase_ != Phase::kLeaving &&
                        member.roster_state() != v1::ROSTER_STATE_REMOVED;
  killed_for_epoch_ = killed_for_epoch_ || (outdated && (!trainer || trainer->running()));
  if (outdated && trainer) trainer->Kill();
  v1::ReportExitRequest report;
  if (WorkerHasEnded() && (!worker_reported_ || outdated)) {
    report.set_state(v1::MEMBER_STATE_LOST);
    report.set_reason(worker->DescribeExit());
  } else if (outdated || (trainer && !trainer->running() && !trainer_reported_)) {
    const int code = trainer ? trainer->exit_code() : 1;
    report.set_state(code == 0 ? v1::MEMBER_STATE_FINISHED : v1::MEMBER_STATE_FAILED);
    // An embedded worker that ended normally has told the coordinator so itself.
    if (launching_.embedded && (member.has_worker() || !HasWorker(member))) {
      report.set_state(v1::MEMBER_STATE_LOST);
    }
    if (trainer) report.set_reason(member.hung() ? member.reason() : trainer->DescribeExit());
  } else {
    return std::nullopt;
  }
  report.set_job(launching_.options.job);
  report.set_rank(rank_);
  report.set_launcher(launching_.id);
  report.set_restart_epoch(restart_epoch_);
  report.set_start_allowance_ms(launching_.start_allowance_ms());
  return report;
}

absl::Status LocalMember::ApplyResponse(const v1::ReportExitResponse& response,
                                        const v1::ReportExitRequest& report) {
  const bool of_worker = report.state() == v1::MEMBER_STATE_LOST && !launching_.embedded;
  (of_worker ? worker_reported_ : trainer_reported_) = true;
  const bool by_itself = phase_ != Phase::kLeaving && !drained_ && !report.reason().empty();
  if (response.action() == v1::ReportExitResponse::ACTION_NONE) {
    restart_epoch_ = std::max(restart_epoch_, response.restart_epoch());
    if (phase_ != Phase::kLeaving) phase_ = Phase::kEnded;
  } else if (response.action() == v1::ReportExitResponse::ACTION_DISMISS) {
    const std::optional<Child>& ended = of_worker ? worker : trainer;
    drained_ = drained_ || (ended && ended->exit_code() == 0);
    if (by_itself && !drained_) Say(report.reason() + ". The job goes on without it.");
    if (phase_ != Phase::kEnded) phase_ = Phase::kLeaving;
  } else {
    Say(killed_for_epoch_ && !of_worker
            ? absl::StrCat("restarting rank ", rank_, "'s trainer with all others.")
            : report.reason() + ". Restarting it.");
    killed_for_epoch_ = false;
    if (trainer) trainer->Kill();
    trainer.reset();
    exit_deadline_.reset();
    restart_epoch_ = response.restart_epoch();
    phase_ = Phase::kWaiting;
    if (of_worker) return StartWorker();
  }
  return absl::OkStatus();
}

void LocalMember::Leave(const v1::Member& member) {
  if (trainer && trainer->running()) {
    if (!exit_deadline_)
      exit_deadline_.emplace(absl::Seconds(launching_.options.grace) + kExitTimeout);
    const bool hears = HasWorker(member) && member.launcher() == launching_.id;
    if ((drained_ || hears) && !exit_deadline_->passed()) return;
    trainer->Kill();
  }
  drained_ = drained_ || (trainer && trainer->exit_code() == 0);
  if (worker) worker->Signal(HasWorker(member) ? SIGQUIT : SIGKILL);
  if (!member.dismissal().empty()) {
    drained_ = false;
    Say(absl::StrCat("the job goes on without rank ", rank_,
                     ", which had just joined: ", member.dismissal()));
  }
  if (drained_) Say(absl::StrCat("rank ", rank_, " has left the job."));
  phase_ = Phase::kGone;
}

}  // namespace shardkeep
