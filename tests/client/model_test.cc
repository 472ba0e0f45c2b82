// The C++ client against real workers.
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/support/draw.h"
#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"

namespace shardkeep {
namespace {

std::span<float> Floats(Model& model, int tensor) {
  const std::span<std::byte> bytes = Must(model.Weights(tensor));
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

// SGD with momentum on whole tensors, in one process.
struct Reference {
  struct Tensor {
    std::vector<double> weights;
    std::vector<double> velocity;
    std::vector<double> gradient;
    bool has_gradient = false;
  };

  void Add(int tensor, const std::vector<float>& values, int members) {
    tensors[tensor].has_gradient = true;
    for (size_t i = 0; i < values.size(); ++i) tensors[tensor].gradient[i] += values[i] / members;
  }
  void ForEachGradient(const std::function<void(double&)>& action) {
    for (Tensor& tensor : tensors) std::ranges::for_each(tensor.gradient, action);
  }
  void Step(double rate) {
    for (auto& [weights, velocity, gradient, has_gradient] : tensors) {
      for (size_t i = 0; has_gradient && i < weights.size(); ++i) {
        velocity[i] = 0.5 * velocity[i] + gradient[i] + 0.1 * weights[i];
        weights[i] -= rate * velocity[i];
      }
    }
  }

  std::vector<Tensor> tensors;
};

// Every member draws the same story, plays its own part, and keeps its own reference.
class Story {
 public:
  Story(Session& session, int seed)
      : session_(session), draw_(seed), spec_(draw_.Spec({DType::kFloat32})) {}

  void Play() {
    model_ = Must(session_.Open(spec_));
    for (int tensor = 0; tensor < std::ssize(spec_.tensors); ++tensor) {
      const std::vector<float> initial = draw_.Normals(spec_.tensors[tensor].elements());
      std::ranges::transform(initial, Floats(*model_, tensor).begin(),
                             [&](float value) { return value + session_.rank(); });
      const std::vector<double> zeros(initial.size());
      reference_.tensors.push_back({{initial.begin(), initial.end()}, zeros, zeros});
      all_.push_back(tensor);
    }
    ASSERT_OK(model_->Start());
    for (int step = 0; step < 5; ++step) {
      for (int member = 0; member < session_.world_size(); ++member) Backward(member);
      Edit();
      Step(0.1 / (step + 1));
    }
  }

 private:
  void Backward(int member) {
    const bool own = member == session_.rank();
    const Overlap overlap{draw_.OneIn(2), draw_.OneIn(2)};
    if (own) model_->SetOverlap(overlap);
    for (int pass = draw_.Between(0, 3); pass > 0; --pass) {
      const bool no_sync = draw_.OneIn(3);
      if (own) model_->SetNoSync(no_sync);
      for (int count = draw_.Between(1, 12); count > 0; --count) {
        const int tensor = draw_.Between(0, static_cast<int>(all_.size()) - 1);
        const std::vector<float> values = draw_.Normals(spec_.tensors[tensor].elements());
        reference_.Add(tensor, values, session_.world_size());
        EXPECT_OK(own ? model_->AddGradient(tensor, {values.data()}) : absl::OkStatus());
      }
      EXPECT_OK(own ? model_->EndBackward() : absl::OkStatus());
    }
  }

  void Edit() {
    if (draw_.OneIn(3)) {
      EXPECT_OK(model_->ClampGradients(all_, -1, 0.5));
      reference_.ForEachGradient([](double& value) { value = std::clamp(value, -1.0, 0.5); });
    }
    if (draw_.OneIn(2)) {
      double squares = 0;
      reference_.ForEachGradient([&](double value) { squares += value * value; });
      const double norm = std::sqrt(squares);
      EXPECT_NEAR(Must(model_->ClipGradientNorm(all_, 3)), norm, 1e-5 * norm);
      reference_.ForEachGradient([&](double& value) { value *= std::min(1.0, 3 / (norm + 1e-6)); });
    }
  }

  void Step(double rate) {
    const ParameterGroup group{
        "sgd", {{"lr", rate}, {"momentum", 0.5}, {"weight_decay", 0.1}}, all_};
    EXPECT_EQ(Must(model_->Step({&group, 1})), StepOutcome::kCommitted);
    reference_.Step(rate);
    const bool keep = draw_.OneIn(4);
    const bool drop = draw_.OneIn(2);
    if (!keep) {
      EXPECT_OK(drop ? model_->DropGradients(all_) : model_->ZeroGradients(all_));
      reference_.ForEachGradient([](double& value) { value = 0; });
      for (Reference::Tensor& tensor : reference_.tensors) tensor.has_gradient &= !drop;
    }
    for (const int tensor : all_) {
      const std::span<float> weights = Floats(*model_, tensor);
      for (size_t i = 0; i < weights.size(); ++i) {
        ASSERT_NEAR(weights[i], reference_.tensors[tensor].weights[i], 1e-5) << tensor;
      }
    }
  }

  Session& session_;
  Draw draw_;
  const ModelSpec spec_;
  std::unique_ptr<Model> model_;
  std::vector<int> all_;
  Reference reference_;
};

class ModelTest : public testing::TestWithParam<std::tuple<int, std::string>> {};

TEST_P(ModelTest, DrawnTrainingEqualsOneProcess) {
  const int members = std::get<0>(GetParam());
  const LocalCluster cluster(members, std::get<1>(GetParam()));
  for (int seed = 0; seed < 12 && !HasFailure(); ++seed) {
    OnEach(members, [&](int rank) {
      SCOPED_TRACE(absl::StrCat("seed ", seed, ", rank ", rank));
      Story(*cluster.sessions[rank], 100 * members + seed).Play();
    });
  }
}

// Ten members make the vote tree two levels deep.
INSTANTIATE_TEST_SUITE_P(Groups, ModelTest,
                         testing::Values(std::tuple(1, "shm"), std::tuple(2, "shm"),
                                         std::tuple(3, "gloo"), std::tuple(10, "shm")));

// Two members, and one weight that starts at zero.
class PairTest : public testing::Test {
 protected:
  PairTest() {
    OnEach(2, [&](int rank) {
      models[rank] = Must(cluster.sessions[rank]->Open({.tensors = {{"w", {}}}}));
      EXPECT_OK(models[rank]->Start());
    });
  }

  absl::StatusOr<StepOutcome> Step(int rank, float gradient, double rate = 1) {
    SK_RETURN_IF_ERROR(models[rank]->DropGradients(std::array{0}));
    SK_RETURN_IF_ERROR(models[rank]->AddGradient(0, {&gradient}));
    const ParameterGroup group{"sgd", {{"lr", rate}}, {0}};
    return models[rank]->Step({&group, 1});
  }
  float Weight(int rank) { return Floats(*models[rank], 0)[0]; }

  LocalCluster cluster{2, "auto"};
  std::array<std::unique_ptr<Model>, 2> models;
};

TEST_F(PairTest, ARefusedStepChangesNothingAndMayBeTriedAgain) {
  OnEach(2, [&](int rank) {
    EXPECT_ERROR(Step(rank, 1, rank + 1), "rank 1 disagrees with rank 0 on \"lr\"");
    EXPECT_EQ(Weight(rank), 0);
    EXPECT_OK(Step(rank, rank == 0 ? 1 : 3));
    EXPECT_EQ(Weight(rank), -2);
    EXPECT_EQ(models[rank]->committed_steps(), 1);
  });
}

TEST_F(PairTest, OneMembersInfinitySkipsTheStepOnAll) {
  OnEach(2, [&](int rank) {
    EXPECT_EQ(Must(Step(rank, rank == 0 ? 1 : INFINITY)), StepOutcome::kSkipped);
    EXPECT_EQ(Weight(rank), 0);
  });
}

TEST_F(PairTest, AMemberThatLeavesFinishesItsLastStepAndIsNamedAtTheNext) {
  OnEach(2, [&](int rank) {
    EXPECT_OK(Step(rank, 1));
    if (rank == 0) models[0] = nullptr;  // It owns the weight.
  });
  EXPECT_ERROR(Step(1, 1), "rank 0's trainer");
  EXPECT_EQ(Weight(1), -1);
}

TEST_F(PairTest, AStoppedWorkerIsNamed) {
  cluster.workers[1] = nullptr;
  EXPECT_ERROR(Step(0, 1), "rank 1's worker");
  EXPECT_ERROR(Step(1, 1), "rank 1's worker");
}

TEST_F(PairTest, MisuseIsRefusedAndDoesNoHarm) {
  EXPECT_ERROR(models[0]->Weights(1), "the tensor's index");
  EXPECT_ERROR(models[0]->AddGradient(0, {}), "is null");
  EXPECT_ERROR(models[0]->Start(), "started already");
  EXPECT_ERROR(cluster.sessions[0]->Open({.tensors = {{"w", {}}}}, {1}), "group");
  EXPECT_ERROR(Session::Connect({.worker = cluster.workers[0]->address()}),
               "already has a trainer");
  OnEach(2, [&](int rank) { EXPECT_OK(Step(rank, 1)); });
}

}  // namespace
}  // namespace shardkeep
