// Tests stage 3 in a loop that repeats, where workers without shared memory gather in collectives.
#include <numeric>

#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kLayers = 10;
constexpr int kBucketElements = 96;  // One bucket.

// Layer i starts at 100 * i, and each step subtracts 1. The loop never waits for the GPU.
void TrainAndGather(Model& model, Workbench& bench, int rank) {
  const float* ones = bench.Upload(std::vector(kBucketElements, 1.0F)).data();
  ParameterGroup group{"sgd", {{"lr", 1}}, std::vector<int>(kLayers)};
  std::iota(group.tensors.begin(), group.tensors.end(), 0);
  for (const int layer : group.tensors) {
    EXPECT_OK(model.WriteWeights(
        layer, bench.Upload(std::vector(kBucketElements, 100.0F * layer)).data()));
  }
  EXPECT_OK(model.Start());
  for (int step = 0; step < 5; ++step) {
    const std::span<float> copies =
        bench.Upload(std::vector<float>(size_t{2} * kLayers * kBucketElements));
    std::vector<float> expected(copies.size());
    const auto read = [&](int layer, Purpose purpose) {
      if (step == 3 && rank == 1 && layer > 2) return;  // Its worker must join all the same.
      const int at = (purpose == Purpose::kForward ? layer : kLayers + layer) * kBucketElements;
      EXPECT_OK(model.ReadWeights(layer, &copies[at], purpose));
      std::fill_n(&expected[at], kBucketElements, 100.0F * layer - step);
    };
    for (const int layer : group.tensors) read(layer, Purpose::kForward);
    for (int layer = kLayers; layer-- > 0;) {
      read(layer, Purpose::kBackward);
      EXPECT_OK(model.AddGradient(layer, {ones, DType::kFloat32, std::make_shared<int>()}));
    }
    EXPECT_OK(model.Step({&group, 1}));
    EXPECT_OK(model.DropGradients(group.tensors));
    EXPECT_TRUE(bench.Read(copies) == expected) << "step " << step << ", rank " << rank;
  }
}

class GatherTest : public testing::TestWithParam<ClusterShape> {};

TEST_P(GatherTest, EveryReadHasTheWeightsOfItsStepAlsoWhenOneRankSkipsLayers) {
  ModelSpec spec{.level = Level::kPGOs, .bucket_cap = kBucketElements};
  for (int layer = 0; layer < kLayers; ++layer)
    spec.tensors.push_back({absl::StrCat(layer), {kBucketElements}});
  const LocalCluster cluster(GetParam());
  OnEach(3, [&](int rank) {
    Device& device = *cluster.trainer_devices[rank];
    Workbench bench(device, device.BorrowStream(nullptr));
    TrainAndGather(*Must(cluster.sessions[rank]->Open(spec)), bench, rank);
  });
}

INSTANTIATE_TEST_SUITE_P(Clusters, GatherTest,
                         testing::ValuesIn(std::vector<ClusterShape>{
                             {"shm", 3},
                             {"gloo", 3, "gloo"},
                             {"fake_random", 3, "nccl", fake::Timing::kRandom, true},
                             {"fake_late", 3, "nccl", fake::Timing::kLate}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
