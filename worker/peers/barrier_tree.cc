#include "worker/peers/barrier_tree.h"

#include <algorithm>

#include "common/sharding/wire.h"
#include "common/status.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {

BarrierTree::BarrierTree(PeerGroup group, bool confirms)
    : group_(std::move(group)), confirms_(confirms) {
  for (int member = 1; member < std::ssize(group_.ranks); ++member) {
    if (VoteTree::ParentOf(member) == group_.self) children_.push_back(member);
  }
}

absl::StatusOr<std::optional<BarrierTree::Sums>> BarrierTree::Join(const Sums& own,
                                                                   absl::Duration timeout) {
  const Deadline deadline(timeout);
  // If only a child has timed out, this member waits for it to come again.
  do {
    SK_ASSIGN_OR_RETURN(const auto request, Collect(own, deadline));
    if (!request) break;
    const absl::StatusOr<v1::BarrierResponse> outcome = AskParent(*request);
    Release(outcome.value_or(v1::BarrierResponse()));
    SK_RETURN_IF_ERROR(outcome.status());
    if (outcome->passed()) return Sums(outcome->sums().begin(), outcome->sums().end());
  } while (!deadline.passed());
  return std::nullopt;
}

absl::StatusOr<BarrierTree::Sums> BarrierTree::Await(const Sums& own) {
  SK_ASSIGN_OR_RETURN(std::optional<Sums> sums, Join(own, group_.timeout));
  if (sums) return *std::move(sums);
  const absl::MutexLock lock(&mutex_);
  const auto members = static_cast<int>(group_.ranks.size());
  std::vector<int> missing;
  bool has_children = false;
  for (const int member : last_failure_.missing()) {
    if (member < 0 || member >= members) continue;
    missing.push_back(group_.ranks[member]);
    has_children = has_children || (member > 0 && member * VoteTree::kFanOut + 1 < members);
  }
  return Aborted("rank ", group_.own_rank(), " gave up waiting for ",
                 missing.empty() ? "its peers" : NameRanks(missing),
                 has_children ? ", or for a rank that reports through it," : "", " after ",
                 absl::FormatDuration(group_.timeout),
                 ". Every rank must reach the same steps; if one may take that long, raise "
                 "--timeout.");
}

absl::StatusOr<std::optional<v1::BarrierRequest>> BarrierTree::Collect(const Sums& own,
                                                                       const Deadline& deadline) {
  const auto settled = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return aborted_ || arrivals_.size() == children_.size();
  };
  const absl::MutexLock lock(&mutex_);
  joining_ = true;
  if (!mutex_.AwaitWithTimeout(absl::Condition(&settled), deadline.left())) {
    last_failure_ = Failure();
    joining_ = false;
    return std::nullopt;
  }
  if (aborted_) return absl::CancelledError("the barrier was aborted");

  auto request = group_.New<v1::BarrierRequest>();
  request.set_generation(ToWire(group_.generation));
  request.set_confirms(confirms_);
  request.set_number(passed_);
  request.set_member(group_.self);
  auto& sums = *request.mutable_sums();
  sums.Add(own.begin(), own.end());
  absl::Duration timeout = deadline.left();
  for (const auto& [member, arrival] : arrivals_) {
    arrival->bound = true;
    timeout = std::min(timeout, arrival->deadline.left());
    sums.Resize(std::max(sums.size(), arrival->request.sums_size()), 0);
    for (int i = 0; i < arrival->request.sums_size(); ++i) sums[i] += arrival->request.sums(i);
  }
  request.set_timeout_ns(absl::ToInt64Nanoseconds(timeout));
  return request;
}

absl::StatusOr<v1::BarrierResponse> BarrierTree::AskParent(const v1::BarrierRequest& request) {
  if (group_.self == 0) {
    v1::BarrierResponse outcome;
    outcome.set_passed(true);
    *outcome.mutable_sums() = request.sums();
    return outcome;
  }
  const int parent = VoteTree::ParentOf(group_.self);
  auto outcome = peers_.Call(group_.addresses[parent], request,
                             absl::Nanoseconds(request.timeout_ns()) + group_.timeout);
  if (outcome.ok()) return outcome;
  return group_.Explain(parent, absl::StrCat("answer rank ", group_.own_rank(), " at a barrier"),
                        outcome.status());
}

void BarrierTree::Release(const v1::BarrierResponse& outcome) {
  const absl::MutexLock lock(&mutex_);
  if (outcome.passed()) ++passed_;
  if (!outcome.passed()) last_failure_ = outcome;
  joining_ = false;
  std::erase_if(arrivals_, [&](const auto& entry) {
    Arrival& arrival = *entry.second;
    arrival.bound = false;
    if (outcome.passed() || arrival.deadline.passed()) arrival.outcome = outcome;
    return arrival.outcome.has_value();
  });
}

absl::StatusOr<v1::BarrierResponse> BarrierTree::Relay(const v1::BarrierRequest& request) {
  const absl::Duration timeout = absl::Nanoseconds(request.timeout_ns());
  Arrival arrival{request, Deadline(std::min(timeout, group_.timeout))};
  const absl::MutexLock lock(&mutex_);
  if (request.generation() != ToWire(group_.generation) || request.number() != passed_ ||
      !std::ranges::binary_search(children_, request.member()) ||
      !arrivals_.emplace(request.member(), &arrival).second) {
    return Aborted("it was not expected at this barrier");
  }
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return aborted_ || arrival.outcome.has_value();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&settled), arrival.deadline.left());
  // This member's own call to its parent has a deadline, and an abort ends it.
  const auto unbound = [&] { return !arrival.bound; };
  mutex_.Await(absl::Condition(&unbound));
  if (arrival.outcome) return *std::move(arrival.outcome);
  v1::BarrierResponse failure = Failure();
  arrivals_.erase(request.member());
  if (aborted_) return Aborted("the barrier ended without a result");
  return failure;
}

v1::BarrierResponse BarrierTree::Failure() const {
  v1::BarrierResponse failure;
  if (!joining_) failure.add_missing(group_.self);
  for (const int child : children_) {
    if (!arrivals_.contains(child)) failure.add_missing(child);
  }
  return failure;
}

void BarrierTree::Abort() {
  peers_.Abort();
  const absl::MutexLock lock(&mutex_);
  aborted_ = true;
}

}  // namespace shardkeep
