#include "server/roster.h"

#include <algorithm>
#include <set>

#include "common/base/limits.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"
#include "server/transport_choice.h"

namespace shardkeep {

bool Roster::changing() const {
  return job_.has_keeping() &&
         Count(v1::ROSTER_STATE_JOINING) + Count(v1::ROSTER_STATE_LEAVING) > 0;
}

std::vector<int> Roster::NextRanks() const {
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
  // Newcomers take the places of the lost.
  if (Count(v1::ROSTER_STATE_JOINING) >= std::ssize(missing)) missing.clear();
  ranks.insert(ranks.end(), missing.begin(), missing.end());
  std::ranges::sort(ranks);
  return ranks.empty() ? leaving : ranks;
}

absl::Status Roster::Admit(int rank) {
  if (!CanResize()) return Refused("job \"", job_.name(), "\" cannot change its size.");
  if (StateOf(rank) == v1::ROSTER_STATE_REMOVED && job_.members(rank).launcher() != 0) {
    return Refused("rank ", rank, " cannot join: ", job_.members(rank).reason());
  }
  std::vector<int> ranks = {rank};
  for (const v1::Layout::Holder& holder : job_.keeping().layout().holders()) {
    if (Holds(job_, holder)) ranks.push_back(holder.rank());
  }
  SK_RETURN_IF_ERROR(ChooseTransport(job_, ranks).status());
  Set(rank, v1::ROSTER_STATE_JOINING);
  job_.mutable_members(rank)->clear_dismissal();
  revisions_.Touch();
  return absl::OkStatus();
}

absl::Status Roster::Drain(const v1::DrainRequest& request) {
  if (!job_.has_keeping() || !CanResize()) {
    return Refused("job \"", job_.name(),
                   "\" cannot change its size. That takes one model, in one ",
                   "shard group, which is being trained under optimizer.steps().");
  }
  std::set<int> leaving;
  for (const int rank : request.ranks()) {
    SK_RETURN_IF_ERROR(CheckIndex("the rank", rank, job_.members_size()));
    if (StateOf(rank) == v1::ROSTER_STATE_ACTIVE) leaving.insert(rank);
  }
  const int floor =
      request.if_spare() ? MinMembers() : std::max(job_.keeping().policy().min_members(), 1);
  if (!leaving.empty() && Count(v1::ROSTER_STATE_ACTIVE) - std::ssize(leaving) < floor) {
    return Refused("job \"", job_.name(), "\" must keep ", floor,
                   " member(s). Add another first, or start it with a lower --min-members.");
  }
  for (const int rank : leaving) {
    Set(rank, HasWorker(job_.members(rank)) ? v1::ROSTER_STATE_LEAVING : v1::ROSTER_STATE_REMOVED);
  }
  for (const int rank : request.ranks()) {
    if (!PlaceOf(job_.keeping().layout(), rank)) Set(rank, v1::ROSTER_STATE_REMOVED);
  }
  if (!leaving.empty()) KeepNeededNewcomers();
  revisions_.Touch();
  return absl::OkStatus();
}

bool Roster::RemoveIfSpare(int rank, bool has_finished) {
  const bool spare = StateOf(rank) != v1::ROSTER_STATE_ACTIVE || has_finished ||
                     (CanResize() && Count(v1::ROSTER_STATE_ACTIVE) > MinMembers());
  if (!spare) return false;
  const bool counted = StateOf(rank) == v1::ROSTER_STATE_ACTIVE;
  Set(rank, v1::ROSTER_STATE_REMOVED);
  if (counted) KeepNeededNewcomers();
  return true;
}

void Roster::CallOffChanges(const std::string& cause) {
  for (v1::Member& member : *job_.mutable_members()) {
    const bool joining = member.roster_state() == v1::ROSTER_STATE_JOINING;
    const bool draining =
        member.roster_state() == v1::ROSTER_STATE_LEAVING && member.dismissal().empty();
    if (!joining && !draining) continue;
    member.set_roster_state(joining ? v1::ROSTER_STATE_REMOVED : v1::ROSTER_STATE_ACTIVE);
    member.set_reason(cause);
  }
}

// A newcomer that the job cannot do without, such as a replacement, is not on probation.
void Roster::AdoptProposal() {
  const v1::Keeping& keeping = job_.keeping();
  const int needed = std::min(MinMembers(), keeping.layout().holders_size());
  int spare = keeping.proposal().holders_size() - needed;
  for (const int old : RanksOf(keeping.layout())) Set(old, v1::ROSTER_STATE_REMOVED);
  for (const int next : RanksOf(keeping.proposal())) {
    if (StateOf(next) == v1::ROSTER_STATE_JOINING && spare-- > 0) {
      job_.mutable_members(next)->set_on_probation(true);
    }
    Set(next, v1::ROSTER_STATE_ACTIVE);
  }
}

void Roster::KeepNeededNewcomers() {
  if (Count(v1::ROSTER_STATE_ACTIVE) <= MinMembers()) EndProbation();
}

void Roster::EndProbation() {
  for (v1::Member& member : *job_.mutable_members()) member.clear_on_probation();
}

bool Roster::DismissJoiner(int rank, const std::string& reason) {
  v1::Member& member = *job_.mutable_members(rank);
  if (StateOf(rank) == v1::ROSTER_STATE_LEAVING) return true;
  const bool holder = PlaceOf(job_.keeping().layout(), rank).has_value();
  const bool joiner = member.on_probation() || rank >= job_.keeping().first_size();
  const bool spare = Count(v1::ROSTER_STATE_ACTIVE) > (member.on_probation() ? 1 : MinMembers());
  if (holder && !(joiner && spare && CanResize())) return false;
  Set(rank, holder && HasWorker(member) ? v1::ROSTER_STATE_LEAVING : v1::ROSTER_STATE_REMOVED);
  member.set_dismissal(reason);
  revisions_.Touch();
  return true;
}

bool Roster::DismissNewcomers(const std::string& reason) {
  bool any = false;
  for (const int rank : RanksOf(job_.keeping().layout())) {
    if (job_.members(rank).on_probation() && DismissJoiner(rank, reason)) any = true;
  }
  return any;
}

std::vector<int> Roster::Close() {
  std::vector<int> ranks;
  for (const int rank : RanksOf(job_.keeping().layout())) {
    const bool out = StateOf(rank) == v1::ROSTER_STATE_REMOVED;
    if (!out && job_.members(rank).dismissal().empty()) ranks.push_back(rank);
  }
  for (v1::Member& member : *job_.mutable_members()) {
    member.set_roster_state(v1::ROSTER_STATE_REMOVED);
    member.clear_on_probation();
  }
  for (const int rank : ranks) Set(rank, v1::ROSTER_STATE_ACTIVE);
  return ranks.empty() ? RanksOf(job_.keeping().layout()) : ranks;
}

int Roster::Count(v1::RosterState state) const {
  return static_cast<int>(std::ranges::count(job_.members(), state, &v1::Member::roster_state));
}

bool Roster::CanResize() const {
  const v1::Keeping& keeping = job_.keeping();
  const v1::RecoveryPolicy& policy = keeping.policy();
  return policy.elastic() && !policy.unsupervised() && !(policy.joint() && policy.embedded()) &&
         keeping.obstacle().empty() && keeping.phase() != v1::Keeping::PHASE_STOPPING;
}

int Roster::MinMembers() const {
  const int wanted = job_.keeping().policy().min_members();
  return wanted > 0 ? wanted : job_.keeping().first_size();
}

}  // namespace shardkeep
