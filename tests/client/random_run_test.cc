// Compares random training runs of the C++ client, against real workers, with one process.
#include <algorithm>
#include <cmath>

#include "tests/support/draw.h"
#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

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

// Every member draws the same random run, executes its own part, and keeps its own reference.
class RandomRun {
 public:
  RandomRun(Session& session, Device& device, int seed)
      : session_(session),
        bench_(device, device.BorrowStream(nullptr)),
        draw_(seed),
        spec_(draw_.Spec({DType::kFloat32})) {
    spec_.level = static_cast<Level>(3 - seed % 3);
  }

  // Returns all the final weights.
  std::vector<float> Run() {
    model_ = Must(session_.Open(spec_));
    for (int tensor = 0; tensor < std::ssize(spec_.tensors); ++tensor) {
      const std::vector<float> initial = draw_.Normals(spec_.tensors[tensor].elements());
      std::vector<float> own = initial;
      for (float& value : own) value += session_.rank();
      Write(tensor, own);
      const std::vector<double> zeros(initial.size());
      reference_.tensors.push_back({{initial.begin(), initial.end()}, zeros, zeros});
      all_.push_back(tensor);
    }
    EXPECT_OK(model_->Start());
    std::vector<float> weights;
    for (int step = 0; step < 5; ++step) {
      for (int member = 0; member < session_.world_size(); ++member) Backward(member);
      Edit();
      if (draw_.OneIn(3)) Overwrite();
      Step(0.1 / (step + 1));
      if (draw_.Between(0, session_.world_size()) == session_.rank()) CheckVelocities();
      weights = ReadAndCheck(Purpose::kForward);
    }
    EXPECT_EQ(ReadAndCheck(Purpose::kOther), weights);
    EXPECT_OK(model_->Synchronize());
    return weights;
  }

 private:
  void Write(int tensor, const std::vector<float>& values) {
    if (Must(model_->IsSharded(tensor))) {
      EXPECT_OK(model_->WriteWeights(tensor, bench_.Upload(values).data()));
    } else {
      bench_.Write(values, Must(model_->Weights(tensor)).data());
    }
  }

  // Does not wait for the GPU.
  std::span<float> Find(int tensor, Purpose purpose) {
    const auto count = static_cast<size_t>(spec_.tensors[tensor].elements());
    if (!Must(model_->IsSharded(tensor))) {
      return {reinterpret_cast<float*>(Must(model_->WeightsOnStream(tensor)).data()), count};
    }
    const std::span<float> copy = bench_.Upload(std::vector<float>(count));
    EXPECT_OK(model_->ReadWeights(tensor, copy.data(), purpose));
    return copy;
  }

  void Overwrite() {
    const int tensor = draw_.Between(0, static_cast<int>(all_.size()) - 1);
    const std::vector<float> weights = draw_.Normals(spec_.tensors[tensor].elements());
    const std::vector<float> velocity = draw_.Normals(spec_.tensors[tensor].elements());
    Write(tensor, weights);
    EXPECT_OK(model_->ResetState(tensor, {"sgd", 1, 1}));
    EXPECT_OK(model_->WriteState(tensor, 0, velocity));
    reference_.tensors[tensor].weights.assign(weights.begin(), weights.end());
    reference_.tensors[tensor].velocity.assign(velocity.begin(), velocity.end());
  }

  void CheckVelocities() {
    for (const int tensor : all_) {
      std::vector<float> velocity(spec_.tensors[tensor].elements());
      EXPECT_OK(model_->ReadState(tensor, 0, velocity));
      EXPECT_LT(Gap(velocity, reference_.tensors[tensor].velocity), 1e-5);
    }
  }

  static double Gap(const std::vector<float>& actual, const std::vector<double>& expected) {
    double gap = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      const double error = std::abs(actual[i] - expected[i]);
      if (!(error <= gap) && !std::isnan(gap)) gap = error;
    }
    return gap;
  }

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
        if (!own) continue;
        if (Must(model_->IsSharded(tensor))) {
          const std::vector<float> weights = bench_.Read(Find(tensor, Purpose::kBackward));
          EXPECT_LT(Gap(weights, reference_.tensors[tensor].weights), 1e-5);
        }
        const auto owner = std::make_shared<int>();  // It is the workbench that keeps the memory.
        EXPECT_OK(
            model_->AddGradient(tensor, {bench_.Upload(values).data(), DType::kFloat32, owner}));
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
  }

  std::vector<float> ReadAndCheck(Purpose purpose) {
    std::vector<std::span<float>> found;
    found.reserve(all_.size());
    for (const int tensor : all_) found.push_back(Find(tensor, purpose));
    std::vector<float> all;
    for (const int tensor : all_) {
      const std::vector<float> weights = bench_.Read(found[tensor]);
      EXPECT_LT(Gap(weights, reference_.tensors[tensor].weights), 1e-5);
      all.insert(all.end(), weights.begin(), weights.end());
    }
    return all;
  }

  Session& session_;
  Workbench bench_;
  Draw draw_;
  ModelSpec spec_;
  std::unique_ptr<Model> model_;
  std::vector<int> all_;
  Reference reference_;
};

// Returns the final weights of each run, which must be the same bits on all members.
std::vector<std::vector<float>> RunAll(const ClusterShape& shape, int count) {
  const LocalCluster cluster(shape);
  std::vector<std::vector<float>> results;
  for (int seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    std::vector<std::vector<float>> by_rank(shape.members);
    OnEach(shape.members, [&](int rank) {
      SCOPED_TRACE(absl::StrCat("seed ", seed, ", rank ", rank));
      by_rank[rank] = RandomRun(*cluster.sessions[rank], *cluster.trainer_devices[rank],
                                100 * shape.members + seed)
                          .Run();
    });
    EXPECT_EQ(std::ranges::count(by_rank, by_rank[0]), shape.members);
    results.push_back(by_rank[0]);
  }
  return results;
}

class RandomRunTest : public testing::TestWithParam<ClusterShape> {};

TEST_P(RandomRunTest, TrainingEqualsOneProcessAndOnAGpuEqualsTheCpu) {
  const int count = GetParam().fake_gpus ? 6 : 12;
  const auto results = RunAll(GetParam(), count);
  if (!GetParam().fake_gpus || HasFailure()) return;
  const auto on_cpu = RunAll({"cpu", GetParam().members}, count);
  for (int seed = 0; seed < count; ++seed) {
    for (size_t i = 0; i < on_cpu[seed].size(); ++i) {
      ASSERT_NEAR(results[seed][i], on_cpu[seed][i], 1e-6) << seed;
    }
  }
}

// A trainer that reads without waiting then gets ahead of the update.
constexpr Delays kSlowUpdate = {{{}, {}, absl::Milliseconds(1), {}}};

INSTANTIATE_TEST_SUITE_P(Clusters, RandomRunTest,
                         testing::ValuesIn(std::vector<ClusterShape>{
                             {"alone", 1},
                             {"embedded", 2, "shm", std::nullopt, true},
                             {"gloo", 3, "gloo"},
                             {"two_levels_of_votes", 10},
                             {"fake_random", 3, "nccl", fake::Timing::kRandom},
                             {"fake_late", 3, "nccl", fake::Timing::kLate, false, kSlowUpdate},
                             {"fake_embedded", 3, "nccl", fake::Timing::kLate, true},
                             {"fake_alone", 1, "nccl", fake::Timing::kRandom, true}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
