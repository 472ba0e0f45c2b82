#include "worker/protocol/committer.h"

#include <algorithm>

#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

absl::Status CompareClaims(const v1::Ballot& ours, const v1::Ballot& theirs) {
  const int count = std::max(ours.claims_size(), theirs.claims_size());
  for (int i = 0; i < count; ++i) {
    const v1::Claim& claim = (i < ours.claims_size() ? ours : theirs).claims(i);
    const auto value_in = [&](const v1::Ballot& ballot) -> absl::string_view {
      if (i >= ballot.claims_size() || ballot.claims(i).topic() != claim.topic()) return "nothing";
      return ballot.claims(i).value();
    };
    if (value_in(theirs) != value_in(ours)) {
      return Refused("rank ", theirs.rank(), " disagrees with rank ", ours.rank(), " on ",
                     claim.topic(), ": ", value_in(theirs), " against ", value_in(ours), ". ",
                     claim.remedy());
    }
  }
  return absl::OkStatus();
}

}  // namespace

Committer::Committer(GenerationId generation, int rank, std::vector<int> children, bool has_witness)
    : generation_(generation),
      rank_(rank),
      children_(std::move(children)),
      has_witness_(has_witness) {}

void Committer::Cast(v1::Ballot ballot) {
  ballot.set_generation(ToWire(generation_));
  ballot.set_number(number_);
  ballot.set_rank(rank_);
  ballots_[rank_] = std::move(ballot);
}

absl::Status Committer::Receive(const v1::Ballot& ballot) {
  if (ballot.generation() != ToWire(generation_)) {
    return Aborted("rank ", ballot.rank(), " voted in generation ", ballot.generation(),
                   ", but the group is in generation ", ToWire(generation_), ".");
  }
  if (ballot.number() != number_) {
    return Invalid("rank ", ballot.rank(), " sent a ballot for vote ", ballot.number(),
                   ", but vote ", number_, " is open.");
  }
  if (std::ranges::count(children_, ballot.rank()) == 0) {
    return Invalid("rank ", ballot.rank(), " does not vote through rank ", rank_, ".");
  }
  ballots_.emplace(ballot.rank(), ballot);
  return absl::OkStatus();
}

std::vector<int> Committer::Missing() const {
  std::vector<int> missing = children_;
  missing.push_back(rank_);
  std::erase_if(missing, [&](int rank) { return ballots_.contains(rank); });
  return missing;
}

v1::Ballot Committer::Merge() const {
  v1::Ballot merged = ballots_.at(rank_);
  for (const int child : children_) {
    if (merged.has_objection()) break;
    const v1::Ballot& ballot = ballots_.at(child);
    auto& sums = *merged.mutable_sums();
    sums.Resize(std::max(sums.size(), ballot.sums_size()), 0);
    for (int i = 0; i < ballot.sums_size(); ++i) sums[i] += ballot.sums(i);
    auto& maxima = *merged.mutable_maxima();
    for (int i = 0; i < std::min(maxima.size(), ballot.maxima_size()); ++i) {
      maxima[i] = std::max(maxima[i], ballot.maxima(i));
    }
    merged.mutable_notes()->insert(ballot.notes().begin(), ballot.notes().end());
    if (ballot.has_objection()) {
      *merged.mutable_objection() = ballot.objection();
    } else if (const absl::Status status = CompareClaims(merged, ballot); !status.ok()) {
      *merged.mutable_objection() = ToProto(status);
    }
  }
  return merged;
}

v1::Decision Committer::Decide(const v1::Ballot& merged) {
  v1::Decision decision;
  decision.set_number(merged.number());
  decision.set_generation(merged.generation());
  if (merged.has_objection()) {
    *decision.mutable_refusal() = merged.objection();
  } else {
    decision.set_commit_id(merged.commit_id());
  }
  decision.set_announcement(merged.announcement());
  *decision.mutable_gathers() = merged.gathers();
  *decision.mutable_sums() = merged.sums();
  *decision.mutable_maxima() = merged.maxima();
  *decision.mutable_notes() = merged.notes();
  return decision;
}

bool Committer::NeedsWitness(const v1::Decision& decision) const {
  return has_witness_ && CommitId{decision.commit_id()} > witnessed_;
}

absl::Status Committer::Witness(const v1::Decision& decision) {
  if (stopped_) return absl::CancelledError("the vote was aborted");
  if (decision.commit_id() != 0 && decision.generation() != ToWire(generation_)) {
    return Aborted("a decision of generation ", decision.generation(), " is stale.");
  }
  seen_ = std::max(seen_, CommitId{decision.commit_id()});
  return absl::OkStatus();
}

CommitId Committer::StopAccepting() {
  stopped_ = true;
  return seen_;
}

absl::Status Committer::Learn(const v1::Decision& decision) {
  if (decision.number() != number_) {
    return absl::InternalError(absl::StrCat("a decision on vote ", decision.number(),
                                            " came while vote ", number_, " is open."));
  }
  if (NeedsWitness(decision)) return absl::InternalError("a commit has not reached its witness.");
  SK_RETURN_IF_ERROR(Witness(decision));
  last_decision_ = decision;
  ballots_.clear();
  ++number_;
  return absl::OkStatus();
}

std::optional<v1::Decision> Committer::DecisionOn(uint64_t number) const {
  return number + 1 == number_ ? last_decision_ : std::nullopt;
}

}  // namespace shardkeep
