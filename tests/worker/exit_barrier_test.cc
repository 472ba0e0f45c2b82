#include "worker/protocol/exit_barrier.h"

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(ExitBarrier, PeersFinishWhatALeavingMemberHasSettledAndNoMore) {
  ExitBarrier leaver;
  ExitBarrier peer;
  ASSERT_OK(leaver.Settle());
  peer.Limit(leaver.Leave(Aborted("left")), Aborted("left"));
  EXPECT_OK(leaver.Check());
  EXPECT_OK(peer.Settle());
  EXPECT_ERROR(peer.Begin(), "left");
}

TEST(ExitBarrier, ASyncRoundThatALeavingMemberHadOnlyBegunFails) {
  ExitBarrier leaver;
  ExitBarrier peer;
  for (ExitBarrier* member : {&leaver, &peer}) {
    ASSERT_OK(member->Settle());
    ASSERT_OK(member->Begin());
  }
  peer.Limit(leaver.Leave(Aborted("left")), Aborted("left"));
  EXPECT_ERROR(leaver.Settle(), "left");
  EXPECT_ERROR(peer.Check(), "left");
}

}  // namespace
}  // namespace shardkeep
