#include "worker/protocol/committer.h"

#include "common/sharding/wire.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

constexpr GenerationId kGeneration{4};

v1::Ballot Claiming(const std::string& rate) {
  v1::Ballot ballot;
  v1::Claim& claim = *ballot.add_claims();
  claim.set_topic("the rate");
  claim.set_value(rate);
  claim.set_remedy("Use one.");
  return ballot;
}

v1::Ballot LeafBallot(int rank, v1::Ballot ballot, GenerationId generation = kGeneration) {
  Committer leaf(generation, rank, {});
  leaf.Cast(std::move(ballot));
  return leaf.Merge();
}

// Rank 2 votes through rank 1, and that through rank 0.
v1::Decision DecideOnChain(v1::Ballot last) {
  v1::Ballot below = LeafBallot(2, std::move(last));
  for (const int rank : {1, 0}) {
    Committer committer(kGeneration, rank, {rank + 1});
    committer.Cast(Claiming("1"));
    EXPECT_EQ(committer.Missing(), std::vector{rank + 1});
    EXPECT_OK(committer.Receive(below));
    EXPECT_TRUE(committer.Missing().empty());
    below = committer.Merge();
  }
  return Committer::Decide(below);
}

TEST(Committer, CommitsWhenAllAgree) { EXPECT_FALSE(DecideOnChain(Claiming("1")).has_refusal()); }

TEST(Committer, OneDifferentOrMissingClaimRefusesTheStep) {
  EXPECT_ERROR(FromProto(DecideOnChain(Claiming("2")).refusal()),
               "rank 2 disagrees with rank 1 on the rate: 2 against 1. Use one.");
  EXPECT_ERROR(FromProto(DecideOnChain({}).refusal()), "nothing against 1");
}

TEST(Committer, OneObjectionRefusesTheStep) {
  v1::Ballot ballot = Claiming("1");
  *ballot.mutable_objection() = ToProto(Exhausted("no room"));
  EXPECT_EQ(FromProto(DecideOnChain(ballot).refusal()), Exhausted("no room"));
}

TEST(Committer, BallotsThatAreStaleOrFromNoChildDoNotCount) {
  Committer root(kGeneration, 0, {1});
  EXPECT_ERROR(root.Receive(LeafBallot(1, {}, GenerationId{3})), "voted in generation 3");
  EXPECT_ERROR(root.Receive(LeafBallot(2, {})), "does not vote through");
  ASSERT_OK(root.Learn({}));
  EXPECT_ERROR(root.Receive(LeafBallot(1, {})), "vote 1 is open");
  EXPECT_EQ(root.Missing(), std::vector({1, 0}));
  EXPECT_TRUE(root.DecisionOn(0).has_value());
  EXPECT_FALSE(root.DecisionOn(1).has_value());
}

}  // namespace
}  // namespace shardkeep
