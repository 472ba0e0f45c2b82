// Tests resharding, and models in several parts, through the C++ client on each device.
#include <cmath>

#include "tests/support/local_cluster.h"
#include "tests/support/meshes.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kRanks = 4;

class MeshTest : public testing::TestWithParam<ClusterShape> {
 protected:
  static void Run(const std::function<void(Session&, Workbench&, int)>& work) {
    const LocalCluster cluster(GetParam());
    OnEach(kRanks, [&](int rank) {
      Device& device = *cluster.trainer_devices[rank];
      Workbench bench(device, device.BorrowStream(nullptr));
      work(*cluster.sessions[rank], bench, rank);
    });
  }
};

int PlaceOn(const Distribution& distribution, int rank) {
  const auto found = std::ranges::find(distribution.ranks, rank);
  return found == distribution.ranks.end() ? -1
                                           : static_cast<int>(found - distribution.ranks.begin());
}

// Term t of the element at offset o is (o % 1000 + 1) * (t + 1), so sums are exact.
std::vector<float> TermOf(const Resharding& what, const Distribution& on, int rank, int factor) {
  std::vector<float> values;
  if (PlaceOn(on, rank) < 0) return values;
  for (const int64_t offset : OffsetsOf(on.PieceAt(PlaceOn(on, rank), what.shape), what.shape)) {
    values.push_back(static_cast<float>((offset % 1000 + 1) * factor));
  }
  return values;
}

void CheckResharding(Session& session, Workbench& bench, const Resharding& what) {
  const int rank = session.rank();
  const int policy = what.source.CountOf(Spread::Kind::kPartial);
  const int scope =
      what.source.IndexAmong(Spread::Kind::kPartial, std::max(PlaceOn(what.source, rank), 0));
  const std::span<float> source = bench.Upload(TermOf(what, what.source, rank, scope + 1));
  Resharding back{what.shape, what.dtype, what.target, what.target};
  for (Spread& spread : back.target.spreads) {
    if (spread.kind == Spread::Kind::kPartial) spread = Spread::Replicate();
  }
  const std::vector<float> expected = TermOf(what, back.target, rank, policy * (policy + 1) / 2);
  const std::span<float> target = bench.Upload(std::vector(expected.size(), NAN));
  const std::span<float> summed = bench.Upload(std::vector(expected.size(), NAN));
  EXPECT_OK(session.Reshard(what, source.data(), target.data()));
  EXPECT_OK(session.Reshard(back, target.data(), summed.data()));
  EXPECT_TRUE(bench.Read(summed) == expected)
      << what.source.ToString() << " to " << what.target.ToString();
}

TEST_P(MeshTest, ReshardingAgreesWithSlicingTheWhole) {
  Run([](Session& session, Workbench& bench, int /*rank*/) {
    for (int seed = 0; seed < 25; ++seed) {
      Draw draw(seed);
      Resharding what{.shape = std::vector<int64_t>(draw.Between(0, 3))};
      for (int64_t& extent : what.shape) extent = draw.Between(1, 7);
      what.source = DrawDistribution(draw, kRanks, static_cast<int>(what.shape.size()));
      what.target = DrawDistribution(draw, kRanks, static_cast<int>(what.shape.size()));
      CheckResharding(session, bench, what);
    }
  });
}

TEST_P(MeshTest, ARankThatDisagreesOrObjectsFailsAllAndNoLaterCall) {
  Run([](Session& session, Workbench& bench, int rank) {
    Resharding what{{6, 6},
                    DType::kFloat32,
                    {{2}, {0, 1}, {Spread::Shard(0)}},
                    {{2}, {2, 3}, {Spread::Shard(1)}}};
    const std::span<float> memory = bench.Upload(std::vector<float>(72));
    for (const auto& [axis, text] :
         {std::pair(0, "rank 3 disagrees with rank 0 on what to reshard"),
          std::pair(2, "rank 3: Shard(2) is out of range")}) {
      Resharding own = what;
      if (rank == 3) own.target.spreads = {Spread::Shard(axis)};
      EXPECT_ERROR(session.Reshard(own, memory.data(), &memory[36]), text);
    }
    CheckResharding(session, bench, what);
  });
}

// Takes one SGD step on a tensor whose elements all have this gradient. Returns its first element.
float StepOnce(Model& model, Workbench& bench, float gradient, double expected_norm) {
  EXPECT_OK(model.AddGradient(0, {bench.Upload(std::vector(100, gradient)).data(), DType::kFloat32,
                                  std::make_shared<int>()}));
  const ParameterGroup group{"sgd", {{"lr", 1}}, {0}};
  const double norm = Must(model.JointGradientNorm(group.tensors));
  EXPECT_TRUE(norm == expected_norm || std::abs(norm - expected_norm) < 1e-9) << norm;
  EXPECT_EQ(Must(model.Step({&group, 1})) == StepOutcome::kSkipped, std::isinf(expected_norm));
  EXPECT_OK(model.DropGradients(group.tensors));
  const std::span<float> weights = bench.Upload(std::vector<float>(100));
  EXPECT_OK(model.ReadWeights(0, weights.data()));
  const std::vector<float> values = bench.Read(weights);
  EXPECT_EQ(values, std::vector(100, values[0]));
  return values[0];
}

std::unique_ptr<Model> Begin(Session& session, Workbench& bench, const Arrangement& arrangement) {
  auto model = Must(session.OpenPart(
      {.tensors = {{"w", {100}}}, .level = Level::kPGOs, .bucket_cap = 64}, arrangement));
  EXPECT_OK(model->WriteWeights(0, bench.Upload(std::vector(100, 10.0F + session.rank())).data()));
  EXPECT_OK(model->Start());
  return model;
}

TEST_P(MeshTest, ShardGroupsAverageOverAllAndStartFromTheFirstRank) {
  Run([](Session& session, Workbench& bench, int rank) {
    const auto model =
        Begin(session, bench, {.group = {rank & 2, rank | 1}, .dp_group = {rank & 1, rank | 2}});
    EXPECT_EQ(StepOnce(*model, bench, 2.0F * rank, 30), 7);
  });
}

TEST_P(MeshTest, StagesShareOneNormAndOneOverflow) {
  Run([](Session& session, Workbench& bench, int rank) {
    const auto model = Begin(session, bench, {.group = {rank & 2, rank | 1}});
    const float after = rank < 2 ? 10 - 3 : 12 - 4;
    EXPECT_EQ(StepOnce(*model, bench, std::array{2.0F, 4.0F, 1.0F, 7.0F}[rank], 50), after);
    EXPECT_EQ(StepOnce(*model, bench, rank == 3 ? INFINITY : 1, INFINITY), after);
  });
}

INSTANTIATE_TEST_SUITE_P(Devices, MeshTest,
                         testing::Values(ClusterShape{"shm", kRanks},
                                         ClusterShape{"gloo", kRanks, "gloo"},
                                         ClusterShape{"fake", kRanks, "nccl", fake::Timing::kLate}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
