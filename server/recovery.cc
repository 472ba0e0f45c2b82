#include "server/recovery.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "server/transport_choice.h"

namespace shardkeep {

using v1::Keeping;

Recovery::Recovery(v1::Job& job, Revisions& revisions, Negotiations& negotiations,
                   absl::Duration lease)
    : job_(job), revisions_(revisions), negotiations_(negotiations), lease_(lease) {
  if (job_.keeping().phase() == Keeping::PHASE_MOVING) EndGeneration(job_.keeping().cause());
}

absl::StatusOr<v1::RecoverResponse> Recovery::Recover(const v1::RecoverRequest& request) {
  const auto kept = [&] {
    return job_.has_keeping() && job_.keeping().model_id() == request.model().id();
  };
  if (request.has_fault()) {
    SK_RETURN_IF_ERROR(OnFault(request));
  } else if (kept() && request.model().generation() == keeping().generation()) {
    SK_RETURN_IF_ERROR(request.has_ready() ? OnReady(request.caller().rank())
                                           : OnCommitReport(request));
  }
  if (kept()) return Response();
  const v1::ModelView view = negotiations_.ViewFor(request.model().id(), request.caller().rank());
  if (view.has_error()) return FromProto(view.error());
  return absl::NotFoundError("the job keeps no such model any more.");
}

absl::Status Recovery::OnFault(const v1::RecoverRequest& request) {
  const v1::RecoverRequest::Fault& fault = request.fault();
  const v1::Model* model = negotiations_.FindInDefaultGroup(request.model().id());
  if (model == nullptr || model->phase() != v1::MODEL_PHASE_RUNNING) return absl::OkStatus();
  if (fault.has_policy() && !job_.has_keeping()) BeginKeeping(*model, fault.steps());
  if (job_.keeping().model_id() != model->id()) return absl::OkStatus();
  if (fault.has_policy()) {
    *keeping().mutable_policy() = fault.policy();
    if (!model->cells().empty()) keeping().mutable_policy()->set_elastic(false);
    revisions_.TouchQuietly();  // The first member's report ends the generation, which wakes all.
  }
  if (request.model().generation() != keeping().generation()) return absl::OkStatus();
  if (fault.planned()) {
    EndGeneration(fault.cause());
    return absl::OkStatus();
  }
  if (keeping().phase() == Keeping::PHASE_MOVING) CallOffChanges(fault.cause());
  keeping().set_faults(keeping().faults() + 1);
  EndGeneration(fault.cause());
  return absl::OkStatus();
}

void Recovery::BeginKeeping(const v1::Model& model, int64_t steps) {
  const std::vector<int> ranks = RosterOf(job_);
  Keeping& kept = keeping();
  kept.set_model_id(model.id());
  kept.set_generation(model.generation());
  kept.set_first_size(static_cast<int>(ranks.size()));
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

// The new layout may itself be the cause of the fault, for example if it does not fit in memory.
void Recovery::CallOffChanges(const std::string& cause) {
  for (v1::Member& member : *job_.mutable_members()) {
    if (member.roster_state() != v1::ROSTER_STATE_JOINING &&
        member.roster_state() != v1::ROSTER_STATE_LEAVING)
      continue;
    member.set_roster_state(member.roster_state() == v1::ROSTER_STATE_JOINING
                                ? v1::ROSTER_STATE_REMOVED
                                : v1::ROSTER_STATE_ACTIVE);
    member.set_reason(cause);
  }
}

void Recovery::EndGeneration(const std::string& cause) {
  if (!keeping().obstacle().empty()) return FailJob(Aborted(cause, " ", keeping().obstacle()));
  keeping().set_cause(cause);
  keeping().set_generation(negotiations_.NextGeneration(keeping().model_id()));
  keeping().set_phase(Keeping::PHASE_SETTLING);
  keeping().clear_proposal();
  commit_reports_.clear();
  ready_.clear();
  change_overdue_ = absl::ZeroDuration();
  revisions_.Touch();
}

bool Recovery::Holds(const v1::Layout::Holder& holder) const {
  const v1::Member& member = job_.members(holder.rank());
  return HasWorker(member) && member.incarnation() == holder.incarnation();
}

bool Recovery::settled() const {
  return keeping().phase() != Keeping::PHASE_SETTLING ||
         std::ranges::all_of(keeping().layout().holders(), [&](const v1::Layout::Holder& holder) {
           return !Holds(holder) || commit_reports_.contains(holder.rank());
         });
}

absl::Status Recovery::OnCommitReport(const v1::RecoverRequest& request) {
  const int rank = request.caller().rank();
  if (!PlaceOf(keeping().layout(), rank) && RosterStateOf(rank) != v1::ROSTER_STATE_JOINING) {
    // Trainers that restart together could not start one at a time.
    const bool joint = keeping().policy().joint() && RosterStateOf(rank) == v1::ROSTER_STATE_SPARE;
    if (!request.commit_report().joins() && !joint)
      return TimedOut("waiting for a trainer to join with.");
    SK_RETURN_IF_ERROR(Admit(rank));
  }
  if (keeping().phase() == Keeping::PHASE_SETTLING) {
    const bool was_settled = settled();
    commit_reports_[rank] = request;
    if (settled() && !was_settled) revisions_.Touch();  // Launchers wait for that.
    if (settled()) Settle();
  }
  const bool current = job_.keeping().generation() == request.model().generation();
  if (!current || job_.keeping().phase() == Keeping::PHASE_MOVING) return absl::OkStatus();
  std::vector<int> absent = RanksOf(keeping().layout());
  std::erase_if(absent, [&](int other) {
    return commit_reports_.contains(other) || RosterStateOf(other) == v1::ROSTER_STATE_REMOVED;
  });
  if (absent.empty()) return TimedOut("waiting for the end of a step, to join.");
  return TimedOut("waiting for ", NameRanks(absent), " to come back. Start it again with the same ",
                  "--job, or give the job --min-members.");
}

absl::Status Recovery::Admit(int rank) {
  if (!CanResize()) return Refused("job \"", job_.name(), "\" cannot change its size.");
  if (RosterStateOf(rank) == v1::ROSTER_STATE_REMOVED && job_.members(rank).launcher() != 0) {
    return Refused("rank ", rank, " cannot join: ", job_.members(rank).reason());
  }
  std::vector<int> ranks = {rank};
  for (const v1::Layout::Holder& holder : keeping().layout().holders()) {
    if (Holds(holder)) ranks.push_back(holder.rank());
  }
  SK_RETURN_IF_ERROR(ChooseTransport(job_, ranks).status());
  SetRosterState(rank, v1::ROSTER_STATE_JOINING);
  revisions_.Touch();
  return absl::OkStatus();
}

// If one holder saw a commit, all had voted for it, and so all can apply it.
void Recovery::Settle() {
  uint64_t commit_id = keeping().commit_id();
  int64_t saved = keeping().saved_steps();
  for (const v1::Layout::Holder& holder : keeping().layout().holders()) {
    if (!Holds(holder)) continue;
    const v1::RecoverRequest::CommitReport& commit_report =
        commit_reports_[holder.rank()].commit_report();
    commit_id = std::max(commit_id, commit_report.commit_id());
    saved = std::max(saved, commit_report.saved_steps());
  }
  keeping().set_saved_steps(saved);
  if (commit_id != keeping().commit_id()) {
    keeping().set_commit_id(commit_id);
    keeping().clear_crashes();
    keeping().clear_faults();
  }
  // The survivors of a crash may end a generation or two before they learn of the crash.
  if (keeping().faults() > 2 + keeping().policy().max_restarts() + 2 * keeping().crashes_size()) {
    keeping().clear_faults();
    if (!keeping().stop_reason().empty()) return FailJob(Aborted(keeping().stop_reason()));
    return SaveAndStop(
        absl::StrCat(keeping().cause(), " That keeps happening, with no step between."));
  }
  const std::vector<int> ranks = NextRanks();
  if (!cells().empty() && ranks != RanksOf(keeping().layout())) {
    return FailJob(Aborted(keeping().cause(), " A model on a mesh needs all its ranks."));
  }
  const auto reported = [&](int rank) { return commit_reports_.contains(rank); };
  if (std::ranges::all_of(ranks, reported)) Propose(ranks);
}

std::vector<int> Recovery::NextRanks() {
  std::vector<int> missing;
  std::vector<int> ranks;
  std::vector<int> leaving;
  for (const v1::Member& member : job_.members()) {
    if (member.roster_state() == v1::ROSTER_STATE_ACTIVE ||
        member.roster_state() == v1::ROSTER_STATE_JOINING) {
      (HasWorker(member) ? ranks : missing).push_back(member.rank());
    }
    if (member.roster_state() == v1::ROSTER_STATE_LEAVING) leaving.push_back(member.rank());
  }
  // Newcomers take the places of the lost, and a job that gives up waits for nobody.
  const bool giving_up = !keeping().stop_reason().empty();
  if (giving_up || CountInRosterState(v1::ROSTER_STATE_JOINING) >= std::ssize(missing))
    missing.clear();
  ranks.insert(ranks.end(), missing.begin(), missing.end());
  if (giving_up) std::erase_if(ranks, [&](int rank) { return !commit_reports_.contains(rank); });
  std::ranges::sort(ranks);
  return ranks.empty() ? leaving : ranks;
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
    offer_ids.push_back(commit_reports_[rank].offer_id());
  }
  const v1::RecoveryPolicy& policy = keeping().policy();
  const bool spread = std::ranges::count(domains, domains.front()) < std::ssize(domains);
  // A trainer's fault on a GPU takes its worker with it, whether that is embedded or under MPS.
  const bool on_gpus = job_.members(ranks.front()).worker().device() == NameOf(DeviceKind::kCuda);
  const bool twins = policy.has_replicas() ? policy.replicas() > 0 : spread || on_gpus;
  if (twins && keeping().stop_reason().empty()) AssignTwins(domains, cells(), proposal);
  keeping().set_phase(Keeping::PHASE_MOVING);
  revisions_.Touch();
  const absl::Status replaced =
      negotiations_.ReplaceParticipants(keeping().model_id(), ranks, offer_ids);
  if (!replaced.ok()) FailJob(replaced);
}

absl::Status Recovery::OnReady(int rank) {
  if (keeping().phase() != Keeping::PHASE_MOVING) return absl::OkStatus();
  ready_.insert(rank);
  const std::vector<int> ranks = RanksOf(keeping().proposal());
  std::vector<int> busy = ranks;
  std::erase_if(busy, [&](int other) { return ready_.contains(other); });
  if (!busy.empty()) return TimedOut("waiting for ", NameRanks(busy), " to fetch its state.");

  if (keeping().policy().joint() && ranks != RanksOf(keeping().layout())) {
    job_.set_restart_epoch(job_.restart_epoch() + 1);
  }
  for (const int old : RanksOf(keeping().layout())) SetRosterState(old, v1::ROSTER_STATE_REMOVED);
  for (const int next : ranks) SetRosterState(next, v1::ROSTER_STATE_ACTIVE);
  *keeping().mutable_layout() = keeping().proposal();
  keeping().clear_proposal();
  keeping().set_phase(Keeping::PHASE_RUNNING);
  revisions_.Touch();
  return absl::OkStatus();
}

v1::RecoverResponse Recovery::Response() const {
  v1::RecoverResponse response;
  *response.mutable_keeping() = keeping();
  if (keeping().phase() == Keeping::PHASE_SETTLING) {
    response.mutable_keeping()->mutable_layout()->clear_holders();
  }
  response.set_transport(negotiations_.FindInDefaultGroup(keeping().model_id())->transport());
  *response.mutable_cells() = cells();
  for (auto& holder : *response.mutable_keeping()->mutable_layout()->mutable_holders()) {
    if (!Holds(holder)) holder.clear_incarnation();
  }
  if (keeping().phase() == Keeping::PHASE_MOVING) {
    *response.mutable_directory() = negotiations_.directory();
  }
  return response;
}

void Recovery::OnWorkerEnded(int rank) {
  const v1::Layout& layout = keeping().layout();
  const std::string cause = job_.members(rank).reason() + ".";
  const bool in_layout = PlaceOf(layout, rank).has_value();
  const bool takes_part = in_layout || RosterStateOf(rank) == v1::ROSTER_STATE_JOINING;
  if (RosterStateOf(rank) != v1::ROSTER_STATE_ACTIVE || HasDeparted(rank) ||
      (CanResize() && CountInRosterState(v1::ROSTER_STATE_ACTIVE) > MinMembers())) {
    SetRosterState(rank, v1::ROSTER_STATE_REMOVED);
    if (in_layout) keeping().add_crashes(rank);
  }
  if (!takes_part) return;
  if (keeping().policy().joint() && keeping().policy().embedded()) {
    return OnStateLost(
        absl::StrCat(cause, " All trainers must restart, and their workers are in them."));
  }
  for (int place = 0; place < layout.holders_size(); ++place) {
    const std::optional<int> twin = TwinOf(layout, place);
    if (Holds(layout.holders(place)) || (twin && Holds(layout.holders(*twin)))) continue;
    return OnStateLost(absl::StrCat(
        cause, " Rank ", layout.holders(place).rank(), "'s shards are lost, ",
        twin ? "and their twin too." : "as they had no twin. --replicas 1 gives one."));
  }
  EndGeneration(cause);
}

void Recovery::OnTrainerAttached(int rank) {
  if (commit_reports_.contains(rank))
    commit_reports_[rank].mutable_commit_report()->set_joins(true);
}

// Only the survivors know whether a step was committed since the last crash. But if this member had
// no trainer when it last reported, then none was, and a new generation would be wasted.
void Recovery::OnTrainerCrashed(int rank, const std::string& cause) {
  const auto found = commit_reports_.find(rank);
  const bool known = found == commit_reports_.end() ? keeping().phase() == Keeping::PHASE_SETTLING
                                                    : !found->second.commit_report().joins();
  if (!known) EndGeneration(cause);
}

void Recovery::OnOtherModel(const std::string& name) {
  if (!keeping().obstacle().empty()) return;
  keeping().set_obstacle(absl::StrCat("The job cannot go on, as it has wrapped a second model, \"",
                                      name, "\". Start it again from its checkpoint."));
  revisions_.Touch();
  if (keeping().phase() != Keeping::PHASE_RUNNING) EndGeneration(keeping().cause());
}

bool Recovery::MayRestart(int rank) {
  if (!keeping().stop_reason().empty()) return false;
  const auto restarts = std::ranges::count(keeping().crashes(), rank);
  keeping().add_crashes(rank);
  revisions_.Touch();
  if (restarts < keeping().policy().max_restarts()) return true;
  SaveAndStop(absl::StrCat(job_.members(rank).reason(), ", after ", restarts,
                           " restart(s) with no step in between (--max-restarts). ",
                           "Look at its output, and mend the cause."));
  return false;
}

bool Recovery::HasDeparted(int rank) const {
  return negotiations_.HasDeparted(keeping().model_id(), rank);
}

absl::Status Recovery::Drain(const v1::DrainRequest& request) {
  if (!job_.has_keeping() || !CanResize()) {
    return Refused("job \"", job_.name(),
                   "\" cannot change its size. That takes one model, in one ",
                   "shard group, which is being trained under optimizer.steps().");
  }
  std::set<int> leaving;
  for (const int rank : request.ranks()) {
    SK_RETURN_IF_ERROR(CheckIndex("the rank", rank, job_.members_size()));
    if (RosterStateOf(rank) == v1::ROSTER_STATE_ACTIVE) leaving.insert(rank);
  }
  const int floor =
      request.if_spare() ? MinMembers() : std::max(keeping().policy().min_members(), 1);
  if (!leaving.empty() &&
      CountInRosterState(v1::ROSTER_STATE_ACTIVE) - std::ssize(leaving) < floor) {
    return Refused("job \"", job_.name(), "\" must keep ", floor,
                   " member(s). Add another first, or start it with a lower --min-members.");
  }
  for (const int rank : leaving) {
    SetRosterState(
        rank, HasWorker(job_.members(rank)) ? v1::ROSTER_STATE_LEAVING : v1::ROSTER_STATE_REMOVED);
  }
  for (const int rank : request.ranks()) {
    if (!PlaceOf(keeping().layout(), rank)) SetRosterState(rank, v1::ROSTER_STATE_REMOVED);
  }
  revisions_.Touch();
  if (keeping().phase() != Keeping::PHASE_RUNNING) EndGeneration(keeping().cause());
  return absl::OkStatus();
}

void Recovery::Advance(absl::Duration elapsed) {
  if (!job_.has_keeping() || keeping().phase() != Keeping::PHASE_RUNNING) return;
  change_overdue_ = ViewFor(0).change_wanted() ? change_overdue_ + elapsed : absl::ZeroDuration();
  if (change_overdue_ > 2 * lease_) EndGeneration("the members change.");
}

void Recovery::CheckModel() {
  if (!job_.has_keeping()) return;
  const v1::Model* model = negotiations_.FindInDefaultGroup(keeping().model_id());
  if (model == nullptr) return StopKeeping();
  if (model->has_error()) FailJob(FromProto(model->error()));
}

v1::JobView Recovery::ViewFor(int rank) const {
  v1::JobView view;
  view.set_kept_model(keeping().model_id());
  view.set_generation(keeping().generation());
  view.set_roster_state(RosterStateOf(rank));
  view.set_change_wanted(job_.has_keeping() &&
                         CountInRosterState(v1::ROSTER_STATE_JOINING) +
                                 CountInRosterState(v1::ROSTER_STATE_LEAVING) >
                             0);
  if (job_.groups(0).ranks_size() < job_.members_size() || job_.has_job_failure()) {
    const std::vector<int> roster = RosterOf(job_);
    view.mutable_roster()->Add(roster.begin(), roster.end());
  }
  return view;
}

int Recovery::CountInRosterState(v1::RosterState roster_state) const {
  return static_cast<int>(
      std::ranges::count(job_.members(), roster_state, &v1::Member::roster_state));
}

bool Recovery::CanResize() const {
  const v1::RecoveryPolicy& policy = keeping().policy();
  return policy.elastic() && !(policy.joint() && policy.embedded()) && keeping().obstacle().empty();
}

int Recovery::MinMembers() const {
  const int wanted = keeping().policy().min_members();
  return wanted > 0 ? wanted : keeping().first_size();
}

void Recovery::SaveAndStop(const std::string& reason) {
  keeping().set_stop_reason(reason);
  EndGeneration(reason);
}

void Recovery::OnStateLost(const std::string& reason) {
  const bool supervised = std::ranges::all_of(
      RanksOf(keeping().layout()), [&](int rank) { return job_.members(rank).launcher() != 0; });
  if (!keeping().policy().checkpoints()) {
    return FailJob(Aborted(reason, " There is no checkpoint_dir to fall back to."));
  }
  if (!supervised || !keeping().obstacle().empty() || !keeping().stop_reason().empty() ||
      job_.job_failure().fallbacks() >= keeping().policy().max_restarts()) {
    return FailJob(
        Aborted(reason, " Mend the cause, and start the job again from its checkpoint."));
  }
  FailJob(Aborted(reason, " The job falls back to its newest checkpoint."), /*falls_back=*/true);
}

void Recovery::FailJob(const absl::Status& status, bool falls_back) {
  v1::JobFailure& job_failure = *job_.mutable_job_failure();
  job_failure.set_model_id(keeping().model_id());
  *job_failure.mutable_error() = ToProto(status);
  job_failure.set_falls_back(falls_back);
  job_failure.set_gave_up(!keeping().stop_reason().empty());
  job_failure.set_fallbacks(job_failure.fallbacks() + 1);
  if (falls_back) job_.set_restart_epoch(job_.restart_epoch() + 1);
  StopKeeping();
}

void Recovery::StopKeeping() {
  std::vector<int> ranks;
  for (v1::Member& member : *job_.mutable_members()) {
    const bool stays = PlaceOf(keeping().layout(), member.rank()) &&
                       (member.roster_state() != v1::ROSTER_STATE_REMOVED);
    member.set_roster_state(stays ? v1::ROSTER_STATE_ACTIVE : v1::ROSTER_STATE_REMOVED);
    if (stays) ranks.push_back(member.rank());
  }
  negotiations_.Retire(keeping().model_id(), ranks.empty() ? RanksOf(keeping().layout()) : ranks);
  job_.clear_keeping();
  commit_reports_.clear();
  ready_.clear();
  revisions_.Touch();
}

}  // namespace shardkeep
