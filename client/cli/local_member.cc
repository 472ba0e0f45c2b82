#include "client/cli/local_member.h"

#include <algorithm>
#include <csignal>

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

// A trainer that has raised an exception takes a moment to exit, and a frozen one never does.
constexpr absl::Duration kExitTimeout = absl::Seconds(3);

}  // namespace

absl::Status LocalMember::StartWorker() {
  told_of_worker_ = false;
  if (launching_.embedded) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(worker, launching_.StartWorker(rank_, local_));
  return absl::OkStatus();
}

absl::StatusOr<bool> LocalMember::Attend(const v1::Job& job, bool stale) {
  if (phase_ == Phase::kGone || rank_ >= job.members_size()) return false;
  const v1::Member& member = job.members(rank_);
  drained_ = drained_ || member.roster_state() == v1::ROSTER_STATE_LEAVING;
  if (!stale && Recovers(job) && phase_ != Phase::kLeaving) KillWhatIsGivenUp(member);

  if (const auto report = NextReport(job)) {
    auto response = launching_.client->Call(*report, Briefly());
    if (!response.ok() && Recovers(job)) return false;
    // Otherwise the lease would tell in the end.
    SK_RETURN_IF_ERROR(Obey(response.value_or(v1::ReportExitResponse()), *report));
    return true;
  }
  const bool out =
      member.roster_state() == v1::ROSTER_STATE_REMOVED || member.launcher() != launching_.id;
  if (out && !stale && phase_ != Phase::kEnded) {
    phase_ = Phase::kLeaving;
    Leave(member);
  } else if (phase_ == Phase::kLeaving && !stale &&
             member.roster_state() == v1::ROSTER_STATE_ACTIVE) {
    told_of_trainer_ = drained_ = false;  // Its leaving has been called off.
    phase_ = Phase::kRunning;
  } else if (phase_ == Phase::kWaiting && MayStartTrainer(job)) {
    SK_ASSIGN_OR_RETURN(trainer, launching_.StartTrainer(rank_, local_, job));
    told_of_trainer_ = false;
    phase_ = Phase::kRunning;
  }
  return false;
}

// Trainers that restart together must not meet one of their predecessors, and need their ranks.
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

void LocalMember::KillWhatIsGivenUp(const v1::Member& member) {
  std::optional<Child>& host = launching_.embedded ? trainer : worker;
  if (member.state() == v1::MEMBER_STATE_LOST && host && host->running() &&
      member.launcher() == launching_.id) {
    Say(member.reason() + ".");
    host->Kill();
  }
  const bool lingers = member.state() == v1::MEMBER_STATE_FAILED && trainer && trainer->running();
  if (!lingers) patience_.reset();
  if (lingers && !patience_) patience_.emplace(kExitTimeout);
  if (lingers && patience_->passed()) trainer->Kill();
}

std::optional<v1::ReportExitRequest> LocalMember::NextReport(const v1::Job& job) {
  const v1::Member& member = job.members(rank_);
  const bool outdated = job.restart_epoch() > restart_epoch_ && Recovers(job) &&
                        phase_ != Phase::kLeaving &&
                        member.roster_state() != v1::ROSTER_STATE_REMOVED;
  killed_for_epoch_ = killed_for_epoch_ || (outdated && (!trainer || trainer->running()));
  if (outdated && trainer) trainer->Kill();
  v1::ReportExitRequest report;
  if (WorkerHasEnded() && (!told_of_worker_ || outdated)) {
    report.set_state(v1::MEMBER_STATE_LOST);
    report.set_reason(worker->Fate());
  } else if (outdated || (trainer && !trainer->running() && !told_of_trainer_)) {
    const int code = trainer ? trainer->exit_code() : 1;
    if (code == kTerminated && job.has_keeping() && launching_.Drain({rank_})) drained_ = true;
    report.set_state(code == 0 ? v1::MEMBER_STATE_FINISHED : v1::MEMBER_STATE_FAILED);
    // An embedded worker that ended in good order has told the coordinator so itself.
    if (launching_.embedded && (member.has_worker() || !HasWorker(member))) {
      report.set_state(v1::MEMBER_STATE_LOST);
    }
    if (trainer) report.set_reason(trainer->Fate());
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

absl::Status LocalMember::Obey(const v1::ReportExitResponse& response,
                               const v1::ReportExitRequest& report) {
  const bool of_worker = report.state() == v1::MEMBER_STATE_LOST && !launching_.embedded;
  (of_worker ? told_of_worker_ : told_of_trainer_) = true;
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
    patience_.reset();
    restart_epoch_ = response.restart_epoch();
    phase_ = Phase::kWaiting;
    if (of_worker) return StartWorker();
  }
  return absl::OkStatus();
}

void LocalMember::Leave(const v1::Member& member) {
  if (trainer && trainer->running()) {
    if (!patience_) patience_.emplace(absl::Seconds(launching_.options.grace) + kExitTimeout);
    const bool hears = HasWorker(member) && member.launcher() == launching_.id;
    if ((drained_ || hears) && !patience_->passed()) return;
    trainer->Kill();
  }
  drained_ = drained_ || (trainer && trainer->exit_code() == 0);
  if (worker) worker->Signal(HasWorker(member) ? SIGTERM : SIGKILL);
  if (drained_) Say(absl::StrCat("rank ", rank_, " has left the job."));
  phase_ = Phase::kGone;
}

}  // namespace shardkeep
