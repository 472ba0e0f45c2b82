// Tests the calls that bring whole tensors to a trainer, on several ranks of the imitated GPU.
#include "tests/support/decay.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

constexpr int kTrainers = 3;
constexpr int kTensors = 5;
constexpr int64_t kTensorSize = 1000;

std::vector<float> Times(double factor, std::vector<float> values) {
  for (float& value : values) value = static_cast<float>(value * factor);
  return values;
}

class WholeTensorTest : public testing::TestWithParam<std::tuple<Level, bool>> {
 protected:
  WholeTensorTest() { spec.bucket_cap = 384; }  // Each tensor spans several buckets.

  // Runs `body` on every rank, after a backward pass whose gradients are the initial weights.
  void AfterBackward(bool kept, const std::function<void(Decay&, int)>& body) {
    const LocalCluster cluster(OnGpus(kTrainers, std::get<bool>(GetParam())));
    OnEach(kTrainers, [&](int rank) {
      Decay trainer(cluster, rank, spec);
      ASSERT_OK(trainer.Open());
      EXPECT_OK(kept ? trainer.Keep() : absl::OkStatus());
      EXPECT_OK(trainer.Forward());
      EXPECT_OK(trainer.Backward());
      body(trainer, rank);
    });
  }

  std::vector<float> Initial(int tensor) const {
    return {initial.begin() + tensor * kTensorSize, initial.begin() + (tensor + 1) * kTensorSize};
  }

  ModelSpec spec = Decay::Spec(std::get<Level>(GetParam()), DType::kFloat32, kTensorSize, kTensors);
  const std::vector<float> initial = Decay::Reference(spec, 0);
};

TEST_P(WholeTensorTest, OneRankReadsWhileTheOthersScaleAndWrite) {
  AfterBackward(false, [&](Decay& trainer, int rank) {
    Model& model = trainer.model();
    const std::vector<int> tensor = {2};
    const std::span<float> whole = trainer.bench().Upload(std::vector<float>(kTensorSize));
    for (const double factor : {1.0, -2.0}) {
      EXPECT_OK(model.ScaleGradients(tensor, factor));
      if (rank != 1) continue;
      const std::vector<float> expected = Times(factor, Initial(2));
      EXPECT_OK(model.ReadGradient(2, whole.data()));
      ExpectClose(trainer.bench().Read(whole), expected);
      EXPECT_NEAR(Must(model.GradientStatistic(2, Statistic::kMin)), std::ranges::min(expected),
                  1e-5);
      EXPECT_NEAR(Must(model.GradientStatistic(2, Statistic::kSum)),
                  std::accumulate(expected.begin(), expected.end(), 0.0), 1e-3);
      EXPECT_NEAR(
          Must(model.GradientNorm(tensor)),
          std::sqrt(std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0)),
          1e-3);
    }
    EXPECT_OK(model.WriteGradient(2, trainer.bench().Upload(Initial(4)).data(), 7));
    EXPECT_OK(model.ReadGradient(2, whole.data()));
    ExpectClose(trainer.bench().Read(whole), Initial(4));
    EXPECT_OK(trainer.Update());
  });
}

// Each trainer gets some gradients, and returns three times those as the new weights.
TEST_P(WholeTensorTest, TrainersUpdateWholeTensors) {
  for (TensorSpec& tensor : spec.tensors) tensor.in_trainers = true;
  for (const bool kept : {false, true}) {
    AfterBackward(kept, [&](Decay& trainer, int) {
      Model& model = trainer.model();
      ParameterGroup group{"trainers", {}, {}};
      std::vector<Move> moves;
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        const bool own = tensor % kTrainers == model.member();
        float* data =
            own ? trainer.bench().Upload(std::vector<float>(kTensorSize)).data() : nullptr;
        moves.push_back({tensor % kTrainers, tensor, TensorArray::kGradient, data});
        group.tensors.push_back(tensor);
      }
      EXPECT_OK(model.GatherToTrainers(moves, {&group, 1}));
      for (Move& move : moves) {
        move.array = TensorArray::kWeights;
        if (move.data == nullptr) continue;
        const std::span<float> whole(static_cast<float*>(move.data), kTensorSize);
        trainer.bench().Write(Times(3, trainer.bench().Read(whole)), whole.data());
      }
      EXPECT_OK(model.ScatterFromTrainers(moves));
      EXPECT_OK(model.Step({&group, 1}).status());
      ExpectClose(Must(trainer.Weights()), Times(3, initial));
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Levels, WholeTensorTest,
                         testing::Combine(testing::ValuesIn(kLevels), testing::Bool()));

}  // namespace
}  // namespace shardkeep
