#include "server/recovery.h"

#include <algorithm>

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

using v1::Keeping;

Recovery::Recovery(v1::Job& job, Revisions& revisions, Negotiations& negotiations,
                   absl::Duration lease)
    : job_(job), revisions_(revisions), negotiations_(negotiations), lease_(lease) {
  // A record that the last release has stored may have a stop reason in any phase.
  if (!job_.keeping().stop_reason().empty()) keeping().set_phase(Keeping::PHASE_STOPPING);
  if (job_.keeping().phase() == Keeping::PHASE_MOVING) EndGeneration(job_.keeping().cause());
}

absl::StatusOr<v1::RecoverResponse> Recovery::Recover(const v1::RecoverRequest& request) {
  const auto kept = [&] {
    return job_.has_keeping() && job_.keeping().model_id() == request.model().id();
  };
  if (request.has_fault()) {
    OnFault(request);
  } else if (kept() && !stopping() && request.model().generation() == keeping().generation()) {
    SK_RETURN_IF_ERROR(request.has_ready() ? OnReady(request) : OnCommitReport(request));
  }
  if (kept()) return ResponseTo(request);
  const v1::ModelView view = negotiations_.ViewFor(request.model().id(), request.caller().rank());
  if (view.has_error()) return FromProto(view.error());
  return absl::NotFoundError("the coordinator has no record of the model any more.");
}

void Recovery::OnFault(const v1::RecoverRequest& request) {
  const v1::RecoverRequest::Fault& fault = request.fault();
  const v1::Model* model = negotiations_.FindInDefaultGroup(request.model().id());
  if (model == nullptr || model->phase() != v1::MODEL_PHASE_RUNNING) return;
  if (fault.has_policy() && !job_.has_keeping()) BeginKeeping(*model, fault.steps());
  if (job_.keeping().model_id() != model->id() || stopping()) return;
  if (fault.has_policy()) {
    *keeping().mutable_policy() = fault.policy();
    if (!model->cells().empty()) keeping().mutable_policy()->set_elastic(false);
    revisions_.TouchQuietly();  // The first member's report ends the generation, which wakes all.
  }
  if (fault.has_policy() && job_.must_resume()) {
    if (fault.steps() == 0) {
      return Stop(
          "this run has trained before, but this start has not resumed from a checkpoint. Make the "
          "script resume from a directory that outlasts its hosts, or give another --run-id to "
          "start from step 0.");
    }
    job_.clear_must_resume();
  }
  if (request.model().generation() != keeping().generation()) return;
  if (fault.planned()) return EndGeneration(fault.cause());
  if (keeping().policy().unsupervised()) return Stop(fault.cause());
  // The new layout may itself be the cause, for example if it does not fit in memory.
  if (keeping().phase() == Keeping::PHASE_MOVING) roster_.CallOffChanges(fault.cause());
  keeping().set_faults(keeping().faults() + 1);
  EndGeneration(fault.cause());
}

void Recovery::BeginKeeping(const v1::Model& model, int64_t steps) {
  const std::vector<int> ranks = RosterOf(job_);
  Keeping& kept = keeping();
  kept.set_model_id(model.id());
  kept.set_generation(model.generation());
  kept.set_first_size(static_cast<int>(ranks.size()));
  kept.set_steps(steps);
  kept.set_saved_steps(steps);
  kept.mutable_layout()->set_generation(model.generation());
  for (const int rank : ranks) {
    v1::Layout::Holder& holder = *kept.mutable_layout()->add_holders();
    holder.set_rank(rank);
    holder.set_incarnation(job_.members(rank).incarnation());
  }
  const int fallbacks =
      job_.job_failure().first_step() == steps ? job_.job_failure().fallbacks() : 0;
  job_.clear_job_failure();
  job_.mutable_job_failure()->set_first_step(steps);
  job_.mutable_job_failure()->set_fallbacks(fallbacks);
  revisions_.Touch();
}

void Recovery::EndGeneration(const std::string& cause) {
  if (stopping()) return;
  if (!keeping().obstacle().empty()) return Stop(absl::StrCat(cause, " ", keeping().obstacle()));
  keeping().set_cause(cause);
  keeping().set_generation(negotiations_.NextGeneration(keeping().model_id()));
  keeping().set_phase(Keeping::PHASE_SETTLING);
  keeping().clear_proposal();
  reports_.clear();
  ready_.clear();
  change_overdue_ = absl::ZeroDuration();
  revisions_.Touch();
}

bool Recovery::IsHolder(int rank) const {
  const std::optional<int> place = PlaceOf(keeping().layout(), rank);
  return place && Holds(job_, keeping().layout().holders(*place));
}

bool Recovery::settled() const {
  return keeping().phase() != Keeping::PHASE_SETTLING ||
         std::ranges::all_of(keeping().layout().holders(), [&](const v1::Layout::Holder& holder) {
           return !Holds(job_, holder) || reports_.contains(holder.rank());
         });
}

absl::Status Recovery::OnCommitReport(const v1::RecoverRequest& request) {
  const int rank = request.caller().rank();
  const Report& report = request.commit_report();
  const auto may_exit = [&] { return !report.exit_reason().empty() && !IsHolder(rank); };
  if (may_exit()) return absl::OkStatus();
  if (!PlaceOf(keeping().layout(), rank) && roster_.StateOf(rank) != v1::ROSTER_STATE_JOINING) {
    // Trainers that restart together could not start one at a time.
    const bool joint =
        keeping().policy().joint() && roster_.StateOf(rank) == v1::ROSTER_STATE_SPARE;
    if (!report.joins() && !joint) return TimedOut("waiting for a trainer to join with.");
    SK_RETURN_IF_ERROR(roster_.Admit(rank));
  }
  if (keeping().phase() == Keeping::PHASE_SETTLING) {
    const bool was_settled = settled();
    reports_[rank] = request;
    if (settled() && !was_settled) revisions_.Touch();  // Launchers wait for that.
    if (settled()) Settle();
  } else if (const auto judged = reports_.find(rank); judged != reports_.end() && IsHolder(rank)) {
    const Report& earlier = judged->second.commit_report();
    // The proposal was made without knowing of this.
    if (report.failure() != earlier.failure() || report.exit_reason() != earlier.exit_reason()) {
      EndGeneration(keeping().cause());
    }
  }
  const bool current = job_.keeping().generation() == request.model().generation();
  if (!current || stopping() || keeping().phase() == Keeping::PHASE_MOVING || may_exit()) {
    return absl::OkStatus();
  }
  std::vector<int> absent = RanksOf(keeping().layout());
  std::erase_if(absent, [&](int other) {
    return reports_.contains(other) || roster_.StateOf(other) == v1::ROSTER_STATE_REMOVED;
  });
  if (absent.empty()) return TimedOut("waiting for the end of a step, to join.");
  return TimedOut("waiting for ", NameRanks(absent), " to come back. Start it again with the same ",
                  "--job, or give the job --min-members.");
}

void Recovery::Settle() {
  SettleLastCommit();
  JudgeFailures();
  if (!stopping()) JudgeExits();
  if (stopping()) return;
  const std::vector<int> ranks = roster_.NextRanks();
  if (!cells().empty() && ranks != RanksOf(keeping().layout())) {
    return Stop(keeping().cause() + " A model on a mesh needs all its ranks.");
  }
  if (std::ranges::all_of(ranks, [&](int rank) { return reports_.contains(rank); })) Propose(ranks);
}

// If one holder saw a commit, all had voted for it, and so all can apply it.
void Recovery::SettleLastCommit() {
  uint64_t commit_id = keeping().commit_id();
  uint64_t final_commit_id = keeping().final_commit_id();
  int64_t saved = keeping().saved_steps();
  int64_t steps = 0;
  for (const v1::Layout::Holder& holder : keeping().layout().holders()) {
    if (!Holds(job_, holder)) continue;
    const Report& report = reports_[holder.rank()].commit_report();
    commit_id = std::max(commit_id, report.commit_id());
    final_commit_id = std::max(final_commit_id, report.final_commit_id());
    saved = std::max(saved, report.saved_steps());
    steps = std::max(steps, report.steps());
  }
  if (steps != keeping().steps()) roster_.EndProbation();
  keeping().set_steps(steps);
  keeping().set_saved_steps(saved);
  keeping().set_commit_id(commit_id);
  if (final_commit_id == keeping().final_commit_id()) return;
  keeping().set_final_commit_id(final_commit_id);
  keeping().clear_crashes();
  keeping().clear_faults();
}

// A job that has trained until a member joined blames that member first.
void Recovery::JudgeFailures() {
  std::string failure;
  for (const auto& [rank, request] : reports_) {
    const Report& report = request.commit_report();
    const bool joining = roster_.StateOf(rank) == v1::ROSTER_STATE_JOINING;
    if (!report.crash().empty() && (joining || job_.members(rank).on_probation())) {
      roster_.DismissJoiner(rank, report.crash());
    }
    if (failure.empty() && roster_.StateOf(rank) == v1::ROSTER_STATE_ACTIVE) {
      failure = report.failure();
    }
  }
  if (!failure.empty() && !roster_.DismissNewcomers(failure)) return Stop(failure);
  // The survivors of a crash may end a generation or two before they learn of the crash.
  if (keeping().faults() <= 2 + keeping().policy().max_restarts() + 2 * keeping().crashes_size()) {
    return;
  }
  keeping().clear_faults();
  const std::string reason = keeping().cause() + " That keeps happening, with no step between.";
  if (!roster_.DismissNewcomers(reason)) Stop(reason, Keeping::AFTER_STOP_GIVE_UP);
}

// Workers that want to end may do so if twins hold their shards. Otherwise the job saves first.
void Recovery::JudgeExits() {
  std::set<int> exiting;
  std::string reason;
  for (const auto& [rank, request] : reports_) {
    const std::string& own = request.commit_report().exit_reason();
    // A member that is leaving hands its shards over in the ordinary way.
    if (own.empty() || roster_.StateOf(rank) == v1::ROSTER_STATE_LEAVING) continue;
    exiting.insert(rank);
    if (reason.empty()) reason = own;
  }
  if (exiting.empty()) return;
  if (AllEndTogether() || FindLostShard(job_, exiting)) {
    return Stop(reason, Keeping::AFTER_STOP_FALL_BACK);
  }
  for (v1::Layout::Holder& holder : *keeping().mutable_layout()->mutable_holders()) {
    if (!exiting.contains(holder.rank())) continue;
    holder.clear_incarnation();
    reports_.erase(holder.rank());
  }
  revisions_.Touch();
}

void Recovery::Propose(const std::vector<int>& ranks) {
  v1::Layout& proposal = *keeping().mutable_proposal();
  proposal.set_generation(keeping().generation());
  std::vector<std::string> domains;
  std::vector<uint64_t> offer_ids;
  for (const int rank : ranks) {
    v1::Layout::Holder& holder = *proposal.add_holders();
    holder.set_rank(rank);
    holder.set_incarnation(job_.members(rank).incarnation());
    domains.push_back(job_.members(rank).worker().failure_domain());
    offer_ids.push_back(reports_[rank].offer_id());
  }
  const v1::RecoveryPolicy& policy = keeping().policy();
  const bool spread = std::ranges::count(domains, domains.front()) < std::ssize(domains);
  // A trainer's fault takes its worker with it if that is embedded, or on a GPU under MPS.
  const bool on_gpus = job_.members(ranks.front()).worker().device() == NameOf(DeviceKind::kCuda);
  if (policy.has_replicas() ? policy.replicas() > 0 : spread || on_gpus || policy.embedded()) {
    AssignTwins(domains, cells(), proposal);
  }
  keeping().set_phase(Keeping::PHASE_MOVING);
  revisions_.Touch();
  const absl::Status replaced =
      negotiations_.ReplaceParticipants(keeping().model_id(), ranks, offer_ids);
  if (!replaced.ok()) Stop(std::string(replaced.message()));
}

absl::Status Recovery::OnReady(const v1::RecoverRequest& request) {
  if (keeping().phase() != Keeping::PHASE_MOVING) return absl::OkStatus();
  ready_.insert(request.caller().rank());
  keeping().set_steps(std::max(keeping().steps(), request.ready().steps()));
  const std::vector<int> ranks = RanksOf(keeping().proposal());
  std::vector<int> busy = ranks;
  std::erase_if(busy, [&](int other) { return ready_.contains(other); });
  if (!busy.empty()) return TimedOut("waiting for ", NameRanks(busy), " to fetch its state.");

  if (keeping().policy().joint() && ranks != RanksOf(keeping().layout())) {
    job_.set_restart_epoch(job_.restart_epoch() + 1);
  }
  roster_.AdoptProposal();
  *keeping().mutable_layout() = keeping().proposal();
  keeping().clear_proposal();
  keeping().set_phase(Keeping::PHASE_RUNNING);
  revisions_.Touch();
  return absl::OkStatus();
}

v1::RecoverResponse Recovery::ResponseTo(const v1::RecoverRequest& request) {
  v1::RecoverResponse response;
  const bool needs_holders =
      keeping().phase() == Keeping::PHASE_MOVING || keeping().phase() == Keeping::PHASE_STOPPING;
  // The holders are set aside, since copying a large job's would take longer than all else.
  v1::Layout aside;
  auto& holders = *keeping().mutable_layout()->mutable_holders();
  if (!needs_holders) holders.Swap(aside.mutable_holders());
  *response.mutable_keeping() = keeping();
  if (!needs_holders) holders.Swap(aside.mutable_holders());
  response.set_transport(negotiations_.FindInDefaultGroup(keeping().model_id())->transport());
  *response.mutable_cells() = cells();
  for (auto& holder : *response.mutable_keeping()->mutable_layout()->mutable_holders()) {
    if (!Holds(job_, holder)) holder.clear_incarnation();
  }
  if (keeping().phase() == Keeping::PHASE_MOVING) {
    *response.mutable_directory() = negotiations_.directory();
  }
  response.set_may_exit(!request.commit_report().exit_reason().empty() && !stopping() &&
                        !IsHolder(request.caller().rank()));
  response.set_restart_epoch(job_.restart_epoch());
  return response;
}

void Recovery::OnWorkerEnded(int rank) {
  const std::string cause = job_.members(rank).reason() + ".";
  const auto& holders = keeping().layout().holders();
  if (stopping()) {
    const auto holds = [&](const v1::Layout::Holder& holder) { return Holds(job_, holder); };
    if (std::ranges::any_of(holders, holds)) return;
    v1::StopOutcome outcome;
    outcome.set_summary(
        absl::StrCat(keeping().stop_reason(), " No worker has reported a save: ", cause));
    return OnStopped(outcome);
  }
  const bool in_layout = PlaceOf(keeping().layout(), rank).has_value();
  const bool takes_part = in_layout || roster_.StateOf(rank) == v1::ROSTER_STATE_JOINING;
  if (roster_.RemoveIfSpare(rank, HasDeparted(rank)) && in_layout) keeping().add_crashes(rank);
  if (!takes_part) return;
  if (const std::optional<int> lost = FindLostShard(job_)) return OnStateLost(*lost, cause);
  if (AllEndTogether()) return Stop(cause, Keeping::AFTER_STOP_FALL_BACK);
  EndGeneration(cause);
}

void Recovery::OnTrainerAttached(int rank) {
  if (!reports_.contains(rank)) return;
  reports_[rank].mutable_commit_report()->set_joins(true);
  reports_[rank].mutable_commit_report()->clear_crash();
}

// Only the survivors know whether a step was committed since the last crash. But if this member had
// no trainer when it last reported, then none was, and a new generation would be wasted.
void Recovery::OnTrainerCrashed(int rank, const std::string& cause) {
  const auto found = reports_.find(rank);
  const bool known = found == reports_.end() ? keeping().phase() == Keeping::PHASE_SETTLING
                                             : !found->second.commit_report().joins();
  if (!known) EndGeneration(cause);
}

bool Recovery::Restart(int rank) {
  if (stopping()) return false;
  const auto restarts = std::ranges::count(keeping().crashes(), rank);
  keeping().add_crashes(rank);
  revisions_.Touch();
  if (restarts >= keeping().policy().max_restarts()) {
    const std::string reason =
        absl::StrCat(job_.members(rank).reason(), ", after ", restarts,
                     " restart(s) with no step in between (--max-restarts). ",
                     "Look at its output, and mend the cause.");
    if (!roster_.DismissJoiner(rank, reason) && !roster_.DismissNewcomers(reason)) {
      Stop(reason, Keeping::AFTER_STOP_GIVE_UP);
      return false;
    }
    keeping().clear_crashes();
    EndGeneration(reason);
    if (roster_.StateOf(rank) != v1::ROSTER_STATE_ACTIVE) return false;
  }
  if (!keeping().policy().joint()) return true;
  job_.set_restart_epoch(job_.restart_epoch() + 1);
  // Trainers that have finished are restarted too, and their workers must hear that first.
  if (negotiations_.ForgetDepartures(keeping().model_id())) EndGeneration(keeping().cause());
  return true;
}

void Recovery::OnOtherModel(const std::string& name) {
  if (!keeping().obstacle().empty()) return;
  keeping().set_obstacle(
      absl::StrCat("The job cannot go on, as it has wrapped a second model, \"", name, "\"."));
  revisions_.Touch();
  if (keeping().phase() != Keeping::PHASE_RUNNING) EndGeneration(keeping().cause());
}

bool Recovery::HasDeparted(int rank) const {
  return negotiations_.HasDeparted(keeping().model_id(), rank);
}

absl::Status Recovery::Drain(const v1::DrainRequest& request) {
  SK_RETURN_IF_ERROR(roster_.Drain(request));
  if (keeping().phase() != Keeping::PHASE_RUNNING) EndGeneration(keeping().cause());
  return absl::OkStatus();
}

void Recovery::Advance(absl::Duration elapsed) {
  if (!job_.has_keeping() || keeping().phase() != Keeping::PHASE_RUNNING) return;
  change_overdue_ = roster_.changing() ? change_overdue_ + elapsed : absl::ZeroDuration();
  if (change_overdue_ > 2 * lease_) EndGeneration("the members change.");
}

v1::JobView Recovery::ViewFor(int rank) const {
  v1::JobView view;
  view.set_kept_model(keeping().model_id());
  view.set_kept_models(keeping().policy().models());
  view.set_generation(keeping().generation());
  view.set_stop_reason(keeping().stop_reason());
  view.set_roster_state(roster_.StateOf(rank));
  view.set_change_wanted(roster_.changing());
  if (job_.groups(0).ranks_size() < job_.members_size() || job_.has_job_failure()) {
    const std::vector<int> roster = RosterOf(job_);
    view.mutable_roster()->Add(roster.begin(), roster.end());
  }
  return view;
}

}  // namespace shardkeep
