#include "bench/swarm/votes.h"

#include <numeric>

#include "bench/swarm/crowd.h"
#include "common/net/rpc.h"
#include "common/status.h"
#include "shardkeep/v1/peer.grpc.pb.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {
namespace {

struct Voter final : v1::Peer::Service {
  grpc::Status Vote(grpc::ServerContext* /*context*/, const v1::VoteRequest* request,
                    v1::Decision* response) override {
    absl::StatusOr<v1::Decision> decision = tree->Relay(request->ballot());
    if (!decision.ok()) return ToGrpc(decision.status());
    *response = *std::move(decision);
    return grpc::Status::OK;
  }
  grpc::Status Witness(grpc::ServerContext* /*context*/, const v1::WitnessRequest* request,
                       v1::WitnessResponse* /*response*/) override {
    return ToGrpc(tree->Witness(request->decision()));
  }

  std::unique_ptr<VoteTree> tree;
  std::unique_ptr<RpcServer> server;
};

// As many claims, and as long, as AdamW with two parameter groups makes.
v1::Ballot BallotOfAStep(int commit_id) {
  constexpr int kClaims = 23;
  v1::Ballot ballot;
  ballot.set_commit_id(commit_id);
  for (int i = 0; i < kClaims; ++i) {
    v1::Claim& claim = *ballot.add_claims();
    claim.set_topic(absl::StrCat("\"option ", i, "\" of parameter group 0"));
    claim.set_value("0.00029999999999999997");
    claim.set_remedy("Use the same value and schedule on every rank.");
  }
  return ballot;
}

}  // namespace

absl::StatusOr<double> TimeVote(int members, int votes) {
  constexpr int kWitness = 1;
  std::vector<Voter> voters(members);
  PeerGroup group{.job = "swarm",
                  .model = ModelId{1},
                  .generation = GenerationId{1},
                  .ranks = std::vector<int>(members),
                  .addresses = std::vector<std::string>(members),
                  .twins = std::vector(members, kWitness),
                  .self = 0,
                  .timeout = kSwarmTimeout};
  std::iota(group.ranks.begin(), group.ranks.end(), 0);
  for (int member = 0; member <= std::max(VoteTree::ParentOf(members - 1), kWitness); ++member) {
    Voter& voter = voters[member];
    SK_ASSIGN_OR_RETURN(voter.server, RpcServer::OnTcp({"127.0.0.1", 0}, {}, voter));
    group.addresses[member] = voter.server->address().ToString();
  }
  for (Voter& voter : voters) {
    voter.tree = std::make_unique<VoteTree>(group);
    ++group.self;
  }
  // One vote follows another at once, and the root notes when it decides.
  std::vector<int64_t> decided;
  AllAtOnce(members, [&](int member) -> absl::Status {
    for (int commit_id = 1; commit_id <= votes + 1; ++commit_id) {
      Span unused;
      SK_ASSIGN_OR_RETURN(const v1::Decision decision,
                          voters[member].tree->Vote(BallotOfAStep(commit_id), unused));
      if (std::cmp_not_equal(decision.commit_id(), commit_id)) return Aborted("a vote was refused");
      if (member == 0) decided.push_back(NowNs());
    }
    return absl::OkStatus();
  });
  std::adjacent_difference(decided.begin(), decided.end(), decided.begin());
  std::sort(decided.begin() + 1, decided.end());
  return static_cast<double>(decided[1 + votes / 2]) * 1e-9;
}

}  // namespace shardkeep
