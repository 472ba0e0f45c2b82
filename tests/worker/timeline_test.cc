#include "worker/base/timeline.h"

#include <gtest/gtest.h>

#include <bitset>

#include "tests/support/draw.h"

namespace shardkeep {
namespace {

TEST(Timeline, TotalsEqualACountOfInstantsInWhateverOrderTheyAreAdded) {
  constexpr int kInstants = 300;
  for (int seed = 0; seed < 200; ++seed) {
    Draw draw(seed);
    Timeline timeline;
    PerStage<std::bitset<kInstants>> busy;
    std::bitset<kInstants> blocked;
    for (int event = 0; event < 30; ++event) {
      const int start = draw.Between(0, kInstants - 40);
      const int end = start + draw.Between(0, 40);
      if (draw.OneIn(3)) {
        timeline.AddTrainerWait({start, end});
        for (int i = start; i < end; ++i) blocked.set(i);
      } else {
        const Stage stage = kStages[draw.Between(0, kStages.size() - 1)];
        const int peer_wait = draw.Between(0, end - start);
        timeline.AddSpan(stage, {start, end, peer_wait}, 0);
        for (int i = start + peer_wait; i < end; ++i) busy[stage].set(i);
      }
    }
    for (const Stage stage : kStages) {
      ASSERT_EQ(timeline.Read(stage).busy_ns, busy[stage].count()) << seed;
      ASSERT_EQ(timeline.Read(stage).exposed_ns, (busy[stage] & blocked).count()) << seed;
    }
  }
}

TEST(Timeline, KeepsSpansOnlyForRecentStepsAndWaitsForLonger) {
  Timeline timeline;
  constexpr int64_t kSteps = Timeline::kRecentSteps + 1;
  for (int64_t now = 0; now < 100 * kSteps; now += 100) {
    timeline.AddSpan(kReduce, {now, now + 40}, 0);
    timeline.AddTrainerWait({now + 50, now + 51});
    timeline.EndStep({now, now + 100});
  }
  timeline.AddTrainerWait({0, 7});
  timeline.AddTrainerWait({100, 103});
  EXPECT_EQ(timeline.Read(kReduce).exposed_ns, 3);
  timeline.AddSpan(kUpdate, {0, 100 * kSteps}, 0);
  EXPECT_EQ(timeline.Read(kUpdate).exposed_ns, kSteps + 7 + 3);
}

TEST(Timeline, TheRatioForgetsOldSteps) {
  Timeline timeline;
  int64_t now = 0;
  const auto run_steps = [&](int64_t exposed) {
    for (size_t step = 0; step < Timeline::kRecentSteps; ++step, now += 100) {
      timeline.AddSpan(kReduce, {now, now + 40}, 0);
      timeline.AddTrainerWait({now, now + exposed});
      timeline.EndStep();
    }
  };
  run_steps(40);
  EXPECT_EQ(timeline.OverlapRatio(kReduce), 0);
  run_steps(10);
  EXPECT_EQ(timeline.OverlapRatio(kReduce), 0.75);
  EXPECT_EQ(timeline.OverlapRatio(kUpdate), std::nullopt);
}

}  // namespace
}  // namespace shardkeep
