// What a job needs of the imitated GPU's memory, also while it changes its size.
#include <latch>

#include "tests/support/decay.h"
#include "tests/support/threads.h"
#include "common/clock.h"
#include "common/coordinator_client.h"

namespace shardkeep {
namespace {

constexpr int kLastStep = 4;

ClusterShape OnGpus(int members, bool embedded) {
  return {"gpus", members, "nccl", fake::Timing::kRandom, embedded};
}

ModelSpec LargeSpec(Level level) { return Decay::Spec(level, DType::kBFloat16, 1 << 15, 24); }

// The workers recover without their trainers, which hear of it only at their next call.
void AwaitLayoutOf(int members, const LocalCluster& cluster) {
  v1::GetStatusRequest request;
  request.set_job("job");
  CoordinatorClient coordinator(cluster.address, {});
  const Deadline deadline(absl::Seconds(30));
  for (Backoff backoff; !deadline.passed(); backoff.Pause()) {
    const v1::Job job = Must(coordinator.Call(request, {.timeout = absl::Seconds(30)})).jobs(0);
    if (!job.has_keeping() || job.keeping().layout().holders_size() == members) return;
  }
}

// Trains a kept model. With `loses_last`, the last member's worker stops after two steps.
void TrainKept(LocalCluster& cluster, const ModelSpec& spec, bool loses_last,
               const std::vector<float>& expected) {
  std::latch halfway(cluster.shape.members);
  OnEach(cluster.shape.members, [&](int rank) {
    Decay trainer(cluster, rank, spec);
    EXPECT_OK(trainer.Open());
    EXPECT_OK(trainer.Keep());
    EXPECT_OK(trainer.TrainTo(2));
    halfway.arrive_and_wait();
    if (loses_last && rank == cluster.shape.members - 1) return cluster.workers[rank].reset();
    if (loses_last) AwaitLayoutOf(cluster.shape.members - 1, cluster);
    EXPECT_OK(trainer.TrainTo(kLastStep));
    ExpectClose(Must(trainer.Weights()), expected, 0.02);
    EXPECT_OK(cluster.trainer_devices[rank]->Poll());
  });
}

class GpuShrinkTest : public testing::TestWithParam<std::tuple<Level, bool>> {
 protected:
  const ModelSpec spec = LargeSpec(std::get<0>(GetParam()));
  const bool embedded = std::get<1>(GetParam());
  const std::vector<float> expected = Decay::Reference(spec, kLastStep);
};

TEST_P(GpuShrinkTest, TrainersGoOnWithEventsThatAreAlive) {
  LocalCluster cluster(OnGpus(4, embedded), {.replicas = 1, .min_members = 3});
  TrainKept(cluster, spec, /*loses_last=*/true, expected);
}

TEST_P(GpuShrinkTest, ItFitsWhereverTheSmallerJobWould) {
  int64_t needed = 0;
  {
    LocalCluster smaller(OnGpus(3, embedded), {.replicas = 1});
    TrainKept(smaller, spec, /*loses_last=*/false, expected);
    for (int gpu = 0; gpu < 3; ++gpu) needed = std::max(needed, smaller.world->PeakBytes(gpu));
  }
  LocalCluster cluster(OnGpus(4, embedded), {.replicas = 1, .min_members = 3});
  cluster.world->SetCapacity(needed);
  TrainKept(cluster, spec, /*loses_last=*/true, expected);
}

INSTANTIATE_TEST_SUITE_P(Jobs, GpuShrinkTest,
                         testing::Values(std::tuple(Level::kOsG, false),
                                         std::tuple(Level::kOs, true),
                                         std::tuple(Level::kPGOs, false)),
                         [](const auto& named) {
                           return std::string(NameOf(std::get<0>(named.param)));
                         });

TEST(GpuMemoryTest, TheTrainerIsAskedForItsCacheBeforeAStepIsRefused) {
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
