// Tests what a step costs on the imitated GPU: its waits, its collectives and its bytes.
#include <barrier>

#include "common/sharding/footprint.h"
#include "tests/support/decay.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

constexpr int kWarmSteps = 4;

struct Counts {
  static Counts Of(const LocalCluster& cluster, int rank) {
    return cluster.WithWorker(rank, [](const fake::Process& process) {
      Counts counts{process.collectives, process.connections, 0};
      for (const auto& [peer, sent] : process.bytes_sent) counts.bytes += sent;
      return counts;
    });
  }
  Counts operator-(const Counts& other) const {
    return {collectives - other.collectives, connections - other.connections, bytes - other.bytes};
  }

  int64_t collectives;
  int64_t connections;
  int64_t bytes;
};

Plan PlanOnGpus(ModelSpec spec, int members) {
  spec.device = DeviceKind::kCuda;
  return Must(Plan::Make(spec, members));
}

// Llama-3-8B, with each width divided by `shrink`. A layer's matrices count as one, as do its
// norms.
ModelSpec Llama(Level level, int64_t shrink = 1) {
  const int64_t width = 4096 / shrink;
  ModelSpec spec{.level = level};
  const auto add = [&](int64_t rows, int64_t columns) {
    spec.tensors.push_back({.name = absl::StrCat(spec.tensors.size()),
                            .shape = {rows, columns},
                            .dtype = DType::kBFloat16,
                            .whole = rows == 1});
  };
  add(128'256 / shrink, width);
  for (int layer = 0; layer < 32; ++layer) {
    add((2 * 4096 + 2 * 1024 + 3 * 14'336) / shrink, width);
    add(1, 2 * width);
  }
  add(1, width);
  add(128'256 / shrink, width);
  return spec;
}

TEST(GpuPlanTest, ALlamaOfEightBillionTakesFewCollectivesOnEightRanks) {
  const Footprint second = FootprintOf(PlanOnGpus(Llama(Level::kOsG), 8), {});
  EXPECT_LE(second.collectives, 130);
  EXPECT_LE(second.bytes_moved, 33e9);
  EXPECT_LE(FootprintOf(PlanOnGpus(Llama(Level::kPGOs), 8), {}).collectives, 200);
}

// This model has as many buckets as the real one, at a size that the imitated GPU can hold.
TEST(GpuPlanTest, ARunningLlamaTakesNoMoreThanItsPlanSays) {
  constexpr int64_t kShrink = 128;
  constexpr int kRanks = 8;
  for (const auto& [level, most] : {std::pair(Level::kOsG, 130), std::pair(Level::kPGOs, 200)}) {
    ModelSpec spec = Llama(level, kShrink);
    spec.bucket_cap = PlanOnGpus(Llama(level), kRanks).largest_slice() * kRanks / kShrink / kShrink;
    const Footprint planned = FootprintOf(PlanOnGpus(spec, kRanks), {});
    const LocalCluster cluster(OnGpus(kRanks));
    OnEach(kRanks, [&, most = most](int rank) {
      Decay trainer(cluster, rank, spec);
      ASSERT_OK(trainer.Open());
      EXPECT_OK(trainer.TrainTo(1));
      const Counts before = Counts::Of(cluster, rank);
      EXPECT_OK(trainer.TrainTo(2));
      const Counts step = Counts::Of(cluster, rank) - before;
      EXPECT_LE(step.collectives, std::min<int64_t>(planned.collectives, most));
      EXPECT_GE(step.collectives, planned.collectives * 0.95);
      const int64_t to_peers = planned.bytes_moved / kRanks * (kRanks - 1);
      EXPECT_LE(step.bytes, to_peers);
      EXPECT_GE(step.bytes, to_peers * 0.95);
    });
  }
}

class GpuStepTest : public testing::TestWithParam<Level> {
 protected:
  const ModelSpec spec = Decay::Spec(GetParam(), DType::kBFloat16);
};

// All GPUs stand still from the first update until every backward pass has returned.
TEST_P(GpuStepTest, ATrainerGetsFromOneVoteToTheNextWithoutItsGpu) {
  const std::vector<float> expected = Decay::Reference(spec, kWarmSteps + 2);
  for (const bool kept : {false, true}) {
    const LocalCluster cluster(OnGpus(2));
    std::barrier together(2);
    OnEach(2, [&](int rank) {
      Decay trainer(cluster, rank, spec);
      ASSERT_OK(trainer.Open());
      EXPECT_OK(kept ? trainer.Keep() : absl::OkStatus());
      EXPECT_OK(trainer.TrainTo(kWarmSteps));
      cluster.WithWorker(rank, [](fake::Process& own) { own.pause_at_next_update = true; });
      EXPECT_OK(trainer.TrainTo(kWarmSteps + 1));
      const Counts before = Counts::Of(cluster, rank);
      EXPECT_OK(trainer.Forward());
      EXPECT_OK(trainer.Backward());
      // By now all work has been launched, including the transfer of gradients to the twin.
      const int reductions = std::ssize(spec.tensors) * (kept ? 2 : 1);
      EXPECT_GE((Counts::Of(cluster, rank) - before).collectives, reductions);
      EXPECT_TRUE(cluster.WithWorker(rank, [&](fake::Process&) { return cluster.world->paused; }));
      together.arrive_and_wait();
      cluster.world->SetPaused(false);
      EXPECT_OK(trainer.Update());
      ExpectClose(Must(trainer.Weights()), expected, 0);
    });
  }
}

TEST_P(GpuStepTest, StepsMakeNoConnectionAndFewEvents) {
  const LocalCluster cluster(OnGpus(3));
  OnEach(3, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    ASSERT_OK(trainer.Open());
    EXPECT_OK(trainer.Keep());
    const Counts start = Counts::Of(cluster, rank);
    EXPECT_OK(trainer.TrainTo(kWarmSteps));
    const auto events = [&] {
      return cluster.WithWorker(rank, [](auto& own) { return own.events_made; });
    };
    const int64_t warm = events();
    EXPECT_OK(trainer.TrainTo(kWarmSteps + 20));
    const Counts all = Counts::Of(cluster, rank) - start;
    EXPECT_EQ(all.connections, 0);
    // A collective takes three events, and the pool grows only to the most that are in use at once.
    EXPECT_LT(events() - warm, all.collectives / 2);
  });
}

// In bfloat16, 256 + 1 + 1 is 256.
TEST_P(GpuStepTest, HalvesTravelAsTheyAreAndAreSummedInFloat) {
  const ModelSpec halves = Decay::Spec(GetParam(), DType::kBFloat16, 960, 1);
  const LocalCluster cluster(OnGpus(3));
  OnEach(3, [&](int rank) {
    Decay trainer(cluster, rank, halves);
    ASSERT_OK(trainer.Open());
    Model& model = trainer.model();
    const Gradient gradient{
        trainer.bench().Upload(std::vector(960, BFloat16::From(rank == 0 ? 256 : 1))).data(),
        DType::kBFloat16, trainer.gradients};
    const Counts before = Counts::Of(cluster, rank);
    EXPECT_OK(model.AddGradient(0, gradient));
    EXPECT_NEAR(Must(model.GradientNorm(std::array{0})), 86 * std::sqrt(960), 1e-6);
    EXPECT_EQ((Counts::Of(cluster, rank) - before).bytes, 960 * 2 * 2 / 3);

    EXPECT_OK(model.DropGradients(std::array{0}));
    const Gradient small{trainer.bench().Upload(std::vector(960, BFloat16::From(1))).data(),
                         DType::kBFloat16, trainer.gradients};
    for (const Gradient& pass : {gradient, small}) {
      EXPECT_OK(model.AddGradient(0, pass));
      EXPECT_OK(model.EndBackward());
    }
    EXPECT_NEAR(Must(model.GradientNorm(std::array{0})), 87 * std::sqrt(960), 1e-6);
  });
}

TEST_P(GpuStepTest, ACheckpointHoldsTheStepAtWhichItWasBegun) {
  for (const bool offload : {false, true}) {
    ModelSpec chosen = spec;
    chosen.offload = offload;
    const std::vector<float> expected = Decay::Reference(chosen, 4);
    const LocalCluster cluster(OnGpus(2, /*embedded=*/offload));
    OnEach(2, [&](int rank) {
      Decay trainer(cluster, rank, chosen);
      ASSERT_OK(trainer.Open());
      Model& model = trainer.model();
      EXPECT_OK(trainer.TrainTo(2));
      const uint64_t save = Must(model.Save(cluster.directory.path() / "saved"));
      EXPECT_OK(trainer.TrainTo(5));
      EXPECT_OK(model.ReadCheckpoint(Must(model.AwaitSave(save)).value_or("")));
      EXPECT_OK(model.Load());
      EXPECT_EQ(model.committed_steps(), 2);
      EXPECT_OK(trainer.TrainTo(4));
      ExpectClose(Must(trainer.Weights()), expected, 0);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Levels, GpuStepTest, testing::ValuesIn(kLevels), NameOfLevel);

TEST(GpuGatherTest, FirstStepsAndEvaluationsCrossHostsOverNccl) {
  const ModelSpec spec = Decay::Spec(Level::kPGOs);
  const std::vector<float> expected = Decay::Reference(spec, 1);
  const LocalCluster cluster(OnGpus(2));
  OnEach(2, [&](int rank) {
    cluster.WithWorker(rank, [](fake::Process& own) { own.imports_nothing = true; });
    Decay trainer(cluster, rank, spec);
    ASSERT_OK(trainer.Open());
    const Counts start = Counts::Of(cluster, rank);
    EXPECT_OK(trainer.TrainTo(1));
    const Counts trained = Counts::Of(cluster, rank);
    // Backward finds the last buckets in their slots.
    EXPECT_GE((trained - start).collectives, 3 * std::ssize(spec.tensors) - 4);
    ExpectClose(Must(trainer.Weights()), expected);
    EXPECT_EQ((Counts::Of(cluster, rank) - trained).collectives, std::ssize(spec.tensors));
  });
}

}  // namespace
}  // namespace shardkeep
