#include "client/cli/diagnosis.h"

#include <gmock/gmock.h>

namespace shardkeep {
namespace {

using testing::HasSubstr;

Activity Member(double peer_wait, double exposed_in_reduce) {
  Activity activity;
  activity.steps = 1;
  activity.peer_wait = peer_wait;
  activity.exposed = {{"reduce", exposed_in_reduce}, {"update", 0.05}, {"checkpoint", 0.9}};
  return activity;
}

TEST(DiagnosisTest, NamesTheLargerOfAStragglerAndAStage) {
  EXPECT_THAT(Diagnose({{0, Member(0.5, 0.3)}, {3, Member(0.05, 0.3)}}), HasSubstr("by rank 3,"));
  EXPECT_THAT(Diagnose({{0, Member(0.3, 0.6)}, {3, Member(0.05, 0.6)}}), HasSubstr("by reduce,"));
}

TEST(DiagnosisTest, NamesRanksThatTakeTurnsAtBeingSlow) {
  Activity blocked = Member(0.3, 0.1);
  blocked.blocked = 0.4;
  EXPECT_THAT(Diagnose({{0, blocked}, {1, blocked}}), HasSubstr("uneven steps"));
}

TEST(DiagnosisTest, BlamesNobodyForWaitsThatAreSmallOrBlockNoTrainer) {
  EXPECT_THAT(Diagnose({{0, Member(0.3, 0.1)}, {1, Member(0.3, 0.1)}}), HasSubstr("own work"));
}

TEST(DiagnosisTest, SaysNothingOfAJobWithoutSteps) {
  EXPECT_THAT(Diagnose({}), HasSubstr("no step has ended"));
  EXPECT_THAT(Diagnose({{0, Activity()}}), HasSubstr("no step has ended"));
}

}  // namespace
}  // namespace shardkeep
