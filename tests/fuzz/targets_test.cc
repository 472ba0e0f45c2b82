#include "tests/fuzz/targets.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace shardkeep {
namespace {

using Input = std::vector<uint8_t>;

// Returns how many of `count` inputs were accepted. Each is `original` with some bytes changed.
int Accepted(bool (*target)(std::span<const uint8_t>), int count, const Input& original,
             int changes) {
  std::mt19937 random(0);
  int accepted = 0;
  while (count-- > 0) {
    Input input = original;
    for (int i = 0; i < changes; ++i) input[random() % input.size()] = random();
    accepted += target(input) ? 1 : 0;
  }
  return accepted;
}

Input CheckpointWith(const std::string& from = "", const std::string& to = "") {
  std::string text = ValidCheckpoint();
  text.replace(text.find(from), from.size(), to);
  return {text.begin(), text.end()};
}

TEST(FuzzTargetsTest, AlteredCheckpointsAreReadOrRefused) {
  EXPECT_TRUE(FuzzCheckpoint(CheckpointWith()));
  const int accepted = Accepted(FuzzCheckpoint, 500, CheckpointWith(), 1);
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, 500);
}

TEST(FuzzTargetsTest, ATensorLargerThanTheShardsIsRefusedBeforeItIsAllocated) {
  EXPECT_FALSE(FuzzCheckpoint(CheckpointWith("[2,3]", "[2,300000000000]")));
}

TEST(FuzzTargetsTest, TheCoordinatorTakesAnyRequests) {
  EXPECT_GT(Accepted(FuzzCoordinator, 1000, Input(200), 200), 500);
}

TEST(FuzzTargetsTest, AWorkerTakesAnyRequests) {
  EXPECT_GT(Accepted(FuzzWorker, 300, Input(40), 80), 100);
}

}  // namespace
}  // namespace shardkeep
