// Tests the C++ client against real workers, when things go wrong.
#include <cmath>

#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

// Two members, and one weight that starts at zero.
class Pair {
 protected:
  explicit Pair(const ClusterShape& shape) : cluster(shape) {
    OnEach(2, [&](int rank) {
      Device& device = *cluster.trainer_devices[rank];
      benches[rank].emplace(device, device.BorrowStream(nullptr));
      models[rank] = Must(cluster.sessions[rank]->Open({.tensors = {{"w", {}}}}));
      EXPECT_OK(models[rank]->Start());
    });
  }

  absl::StatusOr<StepOutcome> Step(int rank, float gradient, double rate = 1) {
    SK_RETURN_IF_ERROR(models[rank]->DropGradients(std::array{0}));
    const float* there = benches[rank]->Upload(std::vector{gradient}).data();
    SK_RETURN_IF_ERROR(
        models[rank]->AddGradient(0, {there, DType::kFloat32, std::make_shared<int>()}));
    const ParameterGroup group{"sgd", {{"lr", rate}}, {0}};
    return models[rank]->Step({&group, 1});
  }
  float Weight(int rank) {
    auto* weight = reinterpret_cast<float*>(Must(models[rank]->Weights(0)).data());
    return benches[rank]->Read(std::span(weight, 1))[0];
  }

  LocalCluster cluster;
  std::array<std::optional<Workbench>, 2> benches;
  std::array<std::unique_ptr<Model>, 2> models;
};

class PairTest : public Pair, public testing::TestWithParam<ClusterShape> {
 protected:
  PairTest() : Pair(GetParam()) {}
};

TEST_P(PairTest, AUrlMustNameABucket) {
  EXPECT_ERROR(models[0]->Save("s3://"), "no place in a bucket");
  EXPECT_ERROR(models[0]->ReadCheckpoint("gs:/bucket/../run"), "no place in a bucket");
  EXPECT_ERROR(models[0]->Keep({.rescue_directory = "s3:/"}), "no place in a bucket");
}

TEST_P(PairTest, ARefusedStepChangesNothingAndMayBeTriedAgain) {
  OnEach(2, [&](int rank) {
    EXPECT_ERROR(Step(rank, 1, rank + 1), "rank 1 disagrees with rank 0 on \"lr\"");
    EXPECT_EQ(Weight(rank), 0);
    EXPECT_OK(Step(rank, rank == 0 ? 1 : 3));
    EXPECT_EQ(Weight(rank), -2);
    EXPECT_EQ(models[rank]->committed_steps(), 1);
  });
}

TEST_P(PairTest, OneMembersInfinitySkipsTheStepOnAll) {
  OnEach(2, [&](int rank) {
    EXPECT_EQ(Must(Step(rank, rank == 0 ? 1 : INFINITY)), StepOutcome::kSkipped);
    EXPECT_EQ(Weight(rank), 0);
  });
}

TEST_P(PairTest, AMemberThatLeavesFinishesItsLastStepAndIsNamedAtTheNext) {
  OnEach(2, [&](int rank) {
    EXPECT_OK(Step(rank, 1));
    if (rank == 0) models[0] = nullptr;  // It owns the weight.
  });
  EXPECT_ERROR(Step(1, 1), "rank 0's trainer");
  EXPECT_EQ(Weight(1), -1);
}

TEST_P(PairTest, AStoppedWorkerIsNamed) {
  cluster.workers[1] = nullptr;
  EXPECT_ERROR(Step(0, 1), "rank 1's worker");
  EXPECT_ERROR(Step(1, 1), "rank 1's worker");
}

TEST_P(PairTest, MisuseIsRefusedAndDoesNoHarm) {
  EXPECT_ERROR(models[0]->Weights(1), "the tensor's index");
  EXPECT_ERROR(models[0]->AddGradient(0, {}), "is null");
  EXPECT_ERROR(models[0]->Start(), "started already");
  EXPECT_ERROR(cluster.sessions[0]->Open({.tensors = {{"w", {}}}}, {1}), "group");
  EXPECT_ERROR(Session::Connect(
                   {.worker = cluster.workers[0]->address(), .device = cluster.trainer_devices[0]}),
               "already has a trainer");
  OnEach(2, [&](int rank) { EXPECT_OK(Step(rank, 1)); });
}

INSTANTIATE_TEST_SUITE_P(Devices, PairTest,
                         testing::Values(ClusterShape{"cpu", 2},
                                         ClusterShape{"fake", 2, "nccl", fake::Timing::kRandom}),
                         testing::PrintToStringParamName());

class GpuPairTest : public Pair, public testing::Test {
 protected:
  GpuPairTest() : Pair({"fake", 2, "nccl", fake::Timing::kLate}) {}
};

TEST_F(GpuPairTest, WeightsThatAPeersAbortHasSpoiltAreNotHandedOut) {
  cluster.coordinator = nullptr;  // Otherwise it might tell rank 1 of the failure in time.
  {
    const std::lock_guard lock(cluster.world->mutex);
    cluster.worker_processes[0]->fail_next_all_gather = true;
  }
  OnEach(2, [&](int rank) { EXPECT_OK(Step(rank, 1)); });
  EXPECT_ERROR(models[1]->Weights(0), "rank 0's worker");
  EXPECT_ERROR(Step(1, 1), "rank 0's worker");
}

}  // namespace
}  // namespace shardkeep
