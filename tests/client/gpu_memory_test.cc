// Tests how much of the imitated GPU's memory a job needs, also while it changes its size.
#include <latch>

#include "common/sharding/footprint.h"
#include "tests/support/decay.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

constexpr int kLastStep = 4;

ModelSpec LargeSpec(Level level) { return Decay::Spec(level, DType::kBFloat16, 1 << 14, 24); }

// Trains a kept model. With `loses_last`, the last member's worker stops after two steps. Rank 0
// goes on first, and the other trainers use their old arena once more after that.
void TrainKept(LocalCluster& cluster, const ModelSpec& spec, bool loses_last) {
  const std::vector<float> expected = Decay::Reference(spec, kLastStep);
  std::latch halfway(cluster.shape.members);
  std::latch resumed(1);
  OnEach(cluster.shape.members, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    EXPECT_OK(trainer.Open());
    EXPECT_OK(trainer.Keep());
    EXPECT_OK(trainer.TrainTo(2));
    halfway.arrive_and_wait();
    if (loses_last && rank == cluster.shape.members - 1) return cluster.workers[rank].reset();
    if (loses_last && rank == 0) {
      EXPECT_OK(trainer.model().AwaitInterruption());
      EXPECT_OK(trainer.model().Resume());
      resumed.count_down();
    }
    if (loses_last) resumed.wait();
    EXPECT_OK(trainer.TrainTo(kLastStep));
    ExpectClose(Must(trainer.Weights()), expected, 0.01);
    EXPECT_OK(cluster.trainer_devices[rank]->Poll());
  });
}

// Three members need a third more of these buckets than four do, and so need new GPU events.
TEST(GpuResizeTest, TrainersGoOnWithEventsThatAreAlive) {
  ModelSpec spec = Decay::Spec(Level::kOsG, DType::kFloat32, 1280, 10);
  spec.bucket_cap = 128;
  ClusterShape shape = OnGpus(4, /*embedded=*/false);
  shape.lease = absl::Seconds(10);
  LocalCluster cluster(shape, {.min_members = 3});
  TrainKept(cluster, spec, /*loses_last=*/true);
}

// The trainer fills the arena with values, as an earlier plan would have left it.
TEST(GpuResizeTest, ARankWithoutGradientsSendsZerosWhateverItsArenaHasHeld) {
  ModelSpec spec = Decay::Spec(Level::kOsG, DType::kFloat32, 960, 1);
  spec.device = DeviceKind::kCuda;
  const Plan plan = Must(Plan::Make(spec, 2));
  const LocalCluster cluster(OnGpus(2, /*embedded=*/false));
  OnEach(2, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    EXPECT_OK(trainer.Open());
    EXPECT_OK(trainer.Keep());
    Model& model = trainer.model();
    trainer.bench().Write(std::vector(plan.arena_bytes() / 4, 7.0F), Must(model.Weights(0)).data());
    const float* const twos = trainer.bench().Upload(std::vector(960, 2.0F)).data();
    EXPECT_OK(model.Resume());
    EXPECT_OK(rank == 0 ? model.AddGradient(0, {twos, DType::kFloat32, trainer.gradients})
                        : absl::OkStatus());
    EXPECT_NEAR(Must(model.GradientNorm(std::array{0})), std::sqrt(960), 1e-5);
  });
}

class GpuMemoryTest : public testing::TestWithParam<Level> {
 protected:
  // Returns the peak memory use of any GPU.
  int64_t PeakOf(int members, int replicas) const {
    LocalCluster cluster(OnGpus(members, embedded), {.replicas = replicas});
    TrainKept(cluster, spec, /*loses_last=*/false);
    int64_t peak = 0;
    for (int gpu = 0; gpu < members; ++gpu) peak = std::max(peak, cluster.world->PeakBytes(gpu));
    return peak;
  }

  const ModelSpec spec = LargeSpec(GetParam());
  const bool embedded = GetParam() == Level::kOs;
};

TEST_P(GpuMemoryTest, ShrinkingFitsWhereverTheSmallerJobWouldWithoutTwins) {
  LocalCluster cluster(OnGpus(4, embedded), {.min_members = 3});
  cluster.world->SetCapacity(PeakOf(3, /*replicas=*/0));
  TrainKept(cluster, spec, /*loses_last=*/true);
}

TEST_P(GpuMemoryTest, TheFootprintIsWhatTheWorkerHolds) {
  ModelSpec large = Decay::Spec(GetParam(), DType::kBFloat16, 1 << 17, 8);
  large.device = DeviceKind::kCuda;
  const Footprint planned = FootprintOf(Must(Plan::Make(large, 2)), {.kept = true, .twin = true});
  const LocalCluster cluster(OnGpus(2));
  OnEach(2, [&](int rank) {
    Decay trainer(cluster, rank, large);
    const int64_t trainers = cluster.world->UsedBytes(rank);
    const auto pinned = [&] {
      return cluster.WithWorker(rank, [](auto& own) { return own.pinned_bytes; });
    };
    EXPECT_OK(trainer.Open());
    EXPECT_OK(trainer.Keep());
    const int64_t pinned_before = pinned();
    EXPECT_OK(trainer.TrainTo(1));
    EXPECT_NEAR(cluster.world->UsedBytes(rank) - trainers, planned.device_total(),
                planned.device_total() * 0.05);
    // Of the twin's 18 bytes for a weight, the masters and moments come with the first step.
    EXPECT_NEAR(pinned() - pinned_before, planned.host_total() * 12.0 / 18,
                planned.host_total() * 0.05);
  });
}

INSTANTIATE_TEST_SUITE_P(Levels, GpuMemoryTest, testing::ValuesIn(kLevels), NameOfLevel);

TEST(GpuTwinTest, AHostWithoutRoomRefusesAtTheStartAndNamesTheWayOut) {
  ModelSpec spec = LargeSpec(Level::kOsG);
  spec.device = DeviceKind::kCuda;
  const Footprint planned = FootprintOf(Must(Plan::Make(spec, 2)), {.kept = true, .twin = true});
  ClusterShape shape = OnGpus(2);
  shape.memory_limit =
      FootprintOf(Must(Plan::Make(spec, 2)), {}).device[kWeights] + planned.host_total();
  const LocalCluster cluster(shape);
  OnEach(2, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    EXPECT_OK(trainer.Open());
    const absl::Status refusal = trainer.model().Keep({});
    EXPECT_TRUE(absl::IsResourceExhausted(refusal));
    EXPECT_ERROR(refusal, absl::StrCat("needs ", planned.host_total(), " bytes"));
    EXPECT_ERROR(refusal, "--replicas 0");
    EXPECT_OK(trainer.model().Keep({.replicas = 0}));
  });
}

TEST(GpuTwinTest, AWorkerThatIsReplacedGetsItsStateAndItsWeightsOverNccl) {
  const ModelSpec spec = Decay::Spec(Level::kOsG);
  const std::vector<float> expected = Decay::Reference(spec, kLastStep);
  LocalCluster cluster(OnGpus(2));
  std::latch halfway(2);
  const auto sent = [&] {
    return cluster.WithWorker(0, [](auto& own) { return own.bytes_sent[1]; });
  };
  OnEach(2, [&](int rank) {
    std::optional<Decay> trainer(std::in_place, cluster, rank, spec);
    EXPECT_OK(trainer->Open());
    EXPECT_OK(trainer->Keep());
    EXPECT_OK(trainer->TrainTo(2));
    halfway.arrive_and_wait();
    if (rank == 1) {
      const int64_t before = sent();
      cluster.workers[1] = nullptr;
      trainer.reset();
      cluster.StartWorker(1);
      cluster.Connect(1);
      EXPECT_OK(trainer.emplace(cluster, 1, spec).Open());
      EXPECT_OK(trainer->Keep());
      // It gets three arrays each of its own shard and its twin shard, and half of the weights.
      EXPECT_GE(sent() - before, (3 + 3 + 1) * std::ssize(expected) / 2 * 4);
    } else {
      EXPECT_OK(trainer->model().AwaitInterruption());
    }
    EXPECT_OK(trainer->TrainTo(kLastStep));
    ExpectClose(Must(trainer->Weights()), expected, 0);
  });
}

TEST(RestorePointTest, AnEarlyCommitWithoutRoomIsRefusedAndChangesNothing) {
  const ModelSpec spec = Decay::Spec(Level::kOsG);
  const Plan plan = Must(Plan::Make(spec, 1));
  const Footprint needs = FootprintOf(plan, {.moments = 2, .kept = true});
  ClusterShape shape{"cpu", 1};
  shape.memory_limit = needs.device_total() + needs.host_total() + RestorePointBytes(plan, 2) / 2;
  const LocalCluster cluster(shape);
  Decay trainer(cluster, 0, spec);
  EXPECT_OK(trainer.Open());
  EXPECT_OK(trainer.Keep());
  EXPECT_OK(trainer.TrainTo(1));
  EXPECT_OK(trainer.Forward());
  EXPECT_OK(trainer.Backward());
  const ParameterGroup group{"adam", {{"lr", 0.1}, {"eps", 1}}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}};
  EXPECT_OK(trainer.model().BeginStep({&group, 1}));
  EXPECT_THAT(trainer.model().FinishStep(/*early=*/true).status().message(),
              testing::HasSubstr("Read weights at the start of the next iteration"));
  ExpectClose(Must(trainer.Weights()), Decay::Reference(spec, 1), 0);
}

TEST(GpuShortageTest, TheTrainerIsAskedForItsCacheBeforeAStepIsRefused) {
  const ModelSpec spec = Decay::Spec(Level::kOsG);
  const std::vector<float> expected = Decay::Reference(spec, 2);
  for (const bool embedded : {false, true}) {
    LocalCluster cluster(OnGpus(1, embedded));
    fake::World& world = *cluster.world;
    constexpr int64_t kCapacity = 4 << 20;
    world.SetCapacity(kCapacity);
    std::atomic<std::byte*> cache = nullptr;
    cluster.Connect(0, [&] {
      if (std::byte* const held = cache.exchange(nullptr)) {
        world.Free(*cluster.trainer_processes[0], held);
      }
    });
    Decay trainer(cluster, 0, spec);
    EXPECT_OK(trainer.Open());
    cache = Must(world.Malloc(*cluster.trainer_processes[0], 0, kCapacity - world.UsedBytes(0)));
    EXPECT_OK(trainer.TrainTo(2));
    EXPECT_EQ(cache, nullptr);
    ExpectClose(Must(trainer.Weights()), expected);
  }
}

}  // namespace
}  // namespace shardkeep
