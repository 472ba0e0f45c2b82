#include "worker/peers/vote_tree.h"

#include "common/base/clock.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

std::vector<int> ChildrenOf(const PeerGroup& group) {
  std::vector<int> children;
  for (int i = 1; i <= VoteTree::kFanOut; ++i) {
    const int child = group.self * VoteTree::kFanOut + i;
    if (child < std::ssize(group.ranks)) children.push_back(group.ranks[child]);
  }
  return children;
}

}  // namespace

VoteTree::VoteTree(PeerGroup group, bool within_part)
    : group_(std::move(group)),
      within_part_(within_part),
      committer_(group_.generation, group_.own_rank(), ChildrenOf(group_),
                 /*has_witness=*/group_.self == 0 && group_.twins[0] >= 0) {}

absl::StatusOr<v1::Decision> VoteTree::Vote(v1::Ballot ballot, Span& span) {
  {
    const absl::MutexLock lock(&mutex_);
    committer_.Cast(std::move(ballot));
    const auto settled = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return aborted_ || committer_.Missing().empty();
    };
    const int64_t cast_ns = NowNs();
    if (!mutex_.AwaitWithTimeout(absl::Condition(&settled), group_.timeout)) {
      return Aborted(NameRanks(committer_.Missing()), " did not vote within ",
                     absl::FormatDuration(group_.timeout), ". Look at the workers' logs.");
    }
    if (aborted_) return absl::CancelledError("the vote was aborted");
    span.peer_wait_ns += NowNs() - cast_ns;
    ballot = committer_.Merge();
  }
  SK_ASSIGN_OR_RETURN(v1::Decision decision,
                      group_.self == 0 ? Decide(ballot) : AskParent(std::move(ballot)));
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(committer_.Learn(decision));
  return decision;
}

absl::StatusOr<v1::Decision> VoteTree::AskParent(v1::Ballot ballot) {
  const int parent = ParentOf(group_.self);
  auto request = group_.New<v1::VoteRequest>();
  request.set_within_part(within_part_);
  *request.mutable_ballot() = std::move(ballot);
  auto decision = peers_.Call(group_.addresses[parent], request, group_.timeout);
  if (decision.ok()) return decision;
  return group_.Explain(parent, absl::StrCat("answer rank ", group_.own_rank(), "'s vote"),
                        decision.status());
}

absl::StatusOr<v1::Decision> VoteTree::Decide(const v1::Ballot& merged) {
  auto request = group_.New<v1::WitnessRequest>();
  const v1::Decision& decision = *request.mutable_decision() = Committer::Decide(merged);
  if (const absl::MutexLock lock(&mutex_); !committer_.NeedsWitness(decision)) return decision;
  const int witness = group_.twins[0];
  SK_RETURN_IF_ERROR(
      group_.Explain(witness, "accept a copy of the decision",
                     peers_.Call(group_.addresses[witness], request, group_.timeout).status()));
  const absl::MutexLock lock(&mutex_);
  committer_.Witnessed(decision);
  return decision;
}

absl::StatusOr<v1::Decision> VoteTree::Relay(const v1::Ballot& ballot) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(committer_.Receive(ballot));
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return aborted_ || committer_.DecisionOn(ballot.number()).has_value();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&settled), group_.timeout);
  if (auto decision = committer_.DecisionOn(ballot.number())) return *std::move(decision);
  return Aborted("the vote ended without a decision");
}

absl::Status VoteTree::Witness(const v1::Decision& decision) {
  const absl::MutexLock lock(&mutex_);
  return committer_.Witness(decision);
}

CommitId VoteTree::Abort() {
  peers_.Abort();
  const absl::MutexLock lock(&mutex_);
  aborted_ = true;
  return committer_.StopAccepting();
}

}  // namespace shardkeep
