// Tests half-precision weights and reductions, and ShareBytes, on each device.
#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kCount = 500;

class PrecisionTest : public testing::TestWithParam<ClusterShape> {
 protected:
  static void Run(const ModelSpec& spec, const std::function<void(Model&, Workbench&, int)>& work) {
    const LocalCluster cluster(GetParam());
    OnEach(3, [&](int rank) {
      Device& device = *cluster.trainer_devices[rank];
      Workbench bench(device, device.BorrowStream(nullptr));
      work(*Must(cluster.sessions[rank]->Open(spec)), bench, rank);
    });
  }
};

TEST_P(PrecisionTest, HalvesAreSummedInFloatAndUpdateTheFirstMembersMasters) {
  const ModelSpec spec{.tensors = {{"w", {kCount}, DType::kBFloat16}},
                       .level = Level::kPGOs,
                       .bucket_cap = 200,
                       .reduce_dtype = DType::kBFloat16};
  for (const bool offload : {false, true}) {
    ModelSpec chosen = spec;
    chosen.offload = offload;
    Run(chosen, [](Model& model, Workbench& bench, int rank) {
      const float initial = 1000.5F + rank;
      EXPECT_OK(
          model.WriteWeights(0, bench.Upload(std::vector(kCount, BFloat16::From(initial))).data()));
      EXPECT_OK(model.SetInitialMasters(0, bench.Upload(std::vector(kCount, initial)).data()));
      EXPECT_OK(model.Start());
      // They round to 256, 1 and 1, which in bfloat16 would add up to 256.
      const std::vector gradient(kCount, rank == 0 ? 256.5F : 1.001F);
      EXPECT_OK(model.AddGradient(
          0, {bench.Upload(gradient).data(), DType::kFloat32, std::make_shared<int>()}));
      const ParameterGroup group{"sgd", {{"lr", 3}}, {0}};
      EXPECT_OK(model.Step({&group, 1}));

      std::vector<float> masters(kCount);
      EXPECT_OK(model.ReadState(0, kMasterWeights, masters));
      EXPECT_EQ(masters, std::vector(kCount, 742.5F));
      const std::span<uint16_t> weights = bench.Upload(std::vector<uint16_t>(kCount));
      EXPECT_OK(model.ReadWeights(0, weights.data()));
      EXPECT_EQ(bench.Read(weights), std::vector(kCount, BFloat16::From(742.5F).bits));
      EXPECT_ERROR(model.Weights(0), "is sharded");
    });
  }
}

TEST_P(PrecisionTest, AllGetTheFirstMembersBytes) {
  Run({.tensors = {{"b", {kCount}, DType::kByte, false}}},
      [](Model& model, Workbench& bench, int rank) {
        EXPECT_OK(model.Start());
        const std::span<std::byte> bytes = Must(model.Weights(0));
        bench.Write(std::vector(kCount, static_cast<std::byte>(7 + rank)), bytes.data());
        EXPECT_OK(model.ShareBytes());
        EXPECT_TRUE(bench.Read(bytes) == std::vector(kCount, std::byte{7}));
      });
}

INSTANTIATE_TEST_SUITE_P(Devices, PrecisionTest,
                         testing::Values(ClusterShape{"cpu", 3},
                                         ClusterShape{"fake", 3, "nccl", fake::Timing::kLate}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
