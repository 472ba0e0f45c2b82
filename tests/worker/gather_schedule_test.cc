#include "worker/protocol/gather_schedule.h"

#include <gtest/gtest.h>

#include "tests/support/draw.h"

namespace shardkeep {
namespace {

constexpr int kTick = -1;

// Plays a trainer's requests, and returns all that its worker would issue.
std::vector<int> Play(GatherSchedule& schedule, const std::vector<int>& requests) {
  std::vector<int> issued;
  for (const int request : requests) {
    if (request != kTick) schedule.Note(request);
    const std::vector<int> due = request == kTick ? schedule.Tick() : schedule.Take(request);
    issued.insert(issued.end(), due.begin(), due.end());
    if (request == kTick) issued.push_back(kTick);
    EXPECT_TRUE(request == kTick || due.empty() || due.back() == request);
  }
  return issued;
}

std::vector<int> DrawStep(Draw& draw) {
  std::vector<int> requests;
  for (int tick = 0; tick < 5; ++tick) {
    for (int count = draw.Between(0, 6); count > 0; --count) requests.push_back(draw.Between(0, 5));
    requests.push_back(kTick);
  }
  return requests;
}

TEST(GatherSchedule, WhateverATrainerWantsItsWorkerIssuesTheFirstMembersLastStep) {
  for (int seed = 0; seed < 500; ++seed) {
    Draw draw(seed);
    const std::vector<int> last = DrawStep(draw);
    GatherSchedule first;
    EXPECT_EQ(Play(first, last), std::vector(5, kTick));
    GatherSchedule other;
    other.BeginStep(first.TakeWanted());
    ASSERT_EQ(Play(other, DrawStep(draw)), last) << seed;
  }
}

}  // namespace
}  // namespace shardkeep
