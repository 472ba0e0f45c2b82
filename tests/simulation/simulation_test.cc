#include <gtest/gtest.h>

#include "tests/simulation/world.h"

namespace shardkeep::simulation {
namespace {

constexpr int kParts = 10;
constexpr int kSchedulesInAPart = 1000;

class SimulationTest : public testing::TestWithParam<int> {};

TEST_P(SimulationTest, NoStepIsLostOrAppliedTwice) {
  std::map<World::End, int> ends;
  uint64_t generations = 0;
  for (int index = 0; index < kSchedulesInAPart; ++index) {
    const int seed = GetParam() * kSchedulesInAPart + index;
    try {
      const World::Outcome outcome = World(seed).Run();
      ++ends[outcome.end];
      generations += outcome.generations;
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ": " << error.what();
    }
  }
  // The schedules would prove little if most jobs were lost, or few recovered or stopped.
  EXPECT_GT(ends[World::End::kFinished], kSchedulesInAPart / 2);
  EXPECT_GT(ends[World::End::kSaved], kSchedulesInAPart / 10);
  EXPECT_LT(ends[World::End::kLost], kSchedulesInAPart / 4);
  EXPECT_GT(generations, kSchedulesInAPart * 3);
}

INSTANTIATE_TEST_SUITE_P(Seeds, SimulationTest, testing::Range(0, kParts));

}  // namespace
}  // namespace shardkeep::simulation
