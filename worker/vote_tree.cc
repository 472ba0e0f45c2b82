#include "worker/vote_tree.h"

#include "absl/cleanup/cleanup.h"
#include "common/clock.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/wire.h"
#include "shardkeep/v1/peer.grpc.pb.h"

namespace shardkeep {
namespace {

std::vector<int> ChildrenOf(const VoteTree::Options& options) {
  std::vector<int> children;
  for (int i = 1; i <= VoteTree::kFanOut; ++i) {
    const int child = options.self * VoteTree::kFanOut + i;
    if (child < std::ssize(options.ranks)) children.push_back(options.ranks[child]);
  }
  return children;
}

}  // namespace

class VoteTree::Parent {
 public:
  explicit Parent(const Options& options)
      : options_(options),
        member_((options.self - 1) / kFanOut),
        stub_(v1::Peer::NewStub(NewChannel(options.addresses[member_]))) {}

  absl::StatusOr<v1::Decision> Ask(v1::Ballot ballot) {
    v1::VoteRequest request;
    request.set_job(options_.job);
    request.set_model_id(ToWire(options_.model));
    *request.mutable_ballot() = std::move(ballot);
    grpc::ClientContext context;
    SetTimeout(context, options_.timeout);
    Watch(&context);
    const absl::Cleanup unwatch = [this] { Watch(nullptr); };
    v1::Decision decision;
    const grpc::Status status = stub_->Vote(&context, request, &decision);
    if (status.ok()) return decision;
    return Aborted("rank ", options_.ranks[member_], "'s worker at ", options_.addresses[member_],
                   " did not answer rank ", options_.ranks[options_.self], "'s vote (",
                   status.error_message(), "). Look at its host and its log.");
  }

  void Abort() {
    const absl::MutexLock lock(&mutex_);
    aborted_ = true;
    if (call_ != nullptr) call_->TryCancel();
  }

 private:
  void Watch(grpc::ClientContext* call) {
    const absl::MutexLock lock(&mutex_);
    call_ = call;
    if (aborted_ && call_ != nullptr) call_->TryCancel();
  }

  const Options& options_;
  const int member_;
  const std::unique_ptr<v1::Peer::Stub> stub_;
  absl::Mutex mutex_;
  grpc::ClientContext* call_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
};

VoteTree::VoteTree(Options options)
    : options_(std::move(options)),
      parent_(options_.self == 0 ? nullptr : std::make_unique<Parent>(options_)),
      committer_(options_.generation, options_.ranks[options_.self], ChildrenOf(options_)) {}

VoteTree::~VoteTree() = default;

absl::StatusOr<v1::Decision> VoteTree::Vote(v1::Ballot ballot, Span& span) {
  {
    const absl::MutexLock lock(&mutex_);
    committer_.Cast(std::move(ballot));
    const auto settled = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return aborted_ || committer_.Missing().empty();
    };
    const int64_t cast_ns = NowNs();
    if (!mutex_.AwaitWithTimeout(absl::Condition(&settled), options_.timeout)) {
      return Aborted(NameRanks(committer_.Missing()), " did not vote within ",
                     absl::FormatDuration(options_.timeout), ". Look at the workers' logs.");
    }
    if (aborted_) return absl::CancelledError("the vote was aborted");
    span.peer_wait_ns += NowNs() - cast_ns;
    ballot = committer_.Merge();
  }
  SK_ASSIGN_OR_RETURN(v1::Decision decision,
                      parent_ ? parent_->Ask(std::move(ballot)) : Committer::Decide(ballot));
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(committer_.Learn(decision));
  return decision;
}

absl::StatusOr<v1::Decision> VoteTree::Relay(const v1::Ballot& ballot) {
  const absl::MutexLock lock(&mutex_);
  SK_RETURN_IF_ERROR(committer_.Receive(ballot));
  const auto settled = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return aborted_ || committer_.DecisionOn(ballot.number()).has_value();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&settled), options_.timeout);
  if (auto decision = committer_.DecisionOn(ballot.number())) return *std::move(decision);
  return Aborted("the vote ended without a decision");
}

void VoteTree::Abort() {
  if (parent_) parent_->Abort();
  const absl::MutexLock lock(&mutex_);
  aborted_ = true;
}

}  // namespace shardkeep
