// Tests that a kept model survives the loss of a trainer, a worker or the coordinator, on the CPU
// and on the imitated GPU, whose NCCL leaves garbage when a member is lost.
#include "absl/synchronization/notification.h"
#include "tests/support/local_cluster.h"
#include "tests/support/threads.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kSteps = 8;
constexpr int kKeptElements = 300;

enum class Victim { kNobody, kTrainer, kWorker, kCoordinator };

ModelSpec SpecAt(int seed) {
  return {
      .tensors = {{"a", {kKeptElements}}, {.name = "b", .shape = {kKeptElements}, .whole = true}},
      .level = static_cast<Level>(1 + seed % 3),
      .bucket_cap = 200,
      .offload = seed % 4 == 3};
}

// The loop of docs/cpp-client.md. Its gradients depend on the weights, and on tracked state.
class Trainer {
 public:
  Trainer(Session& session, Device& device, std::function<void()> between_calls)
      : session_(session),
        bench_(device, device.BorrowStream(nullptr)),
        tick_(std::move(between_calls)) {}

  // Fails if the fault hits this member.
  absl::StatusOr<std::vector<float>> Train(const ModelSpec& spec) {
    SK_ASSIGN_OR_RETURN(model_, session_.Open(spec));
    for (const int tensor : kAll)
      SK_RETURN_IF_ERROR(Write(tensor, Draw(tensor).Normals(kKeptElements)));
    SK_RETURN_IF_ERROR(model_->Start());
    if (!model_->inherited()) {
      SK_RETURN_IF_ERROR(model_->Track("0"));
      SK_RETURN_IF_ERROR(model_->Keep({.replicas = 1}));
    }
    while (true) {
      SK_ASSIGN_OR_RETURN(const Resumption resumption, model_->Resume());
      sum_ = std::stoi(resumption.tracked);
      absl::StatusOr<std::vector<float>> weights = Steps();
      if (weights.ok() || !model_->interrupted()) return weights;
    }
  }

 private:
  static constexpr std::array kAll = {0, 1};

  absl::StatusOr<std::vector<float>> Steps() {
    while (model_->committed_steps() < kSteps) SK_RETURN_IF_ERROR(Step());
    SK_ASSIGN_OR_RETURN(std::vector<float> all, Read(0, Purpose::kOther));
    SK_ASSIGN_OR_RETURN(const std::vector<float> second, Read(1, Purpose::kOther));
    all.insert(all.end(), second.begin(), second.end());
    return all;
  }

  absl::Status Step() {
    const auto step = static_cast<int>(model_->committed_steps());
    for (const int tensor : kAll) {
      tick_();
      SK_ASSIGN_OR_RETURN(std::vector<float> values, Read(tensor, Purpose::kForward));
      if (step % 3 == 1) {
        SK_ASSIGN_OR_RETURN(std::vector<float> edited, Read(tensor, Purpose::kOther));
        for (float& value : edited) value /= 2;
        SK_RETURN_IF_ERROR(Write(tensor, edited));
      }
      const std::vector<float> noise = Draw(sum_ + session_.rank()).Normals(kKeptElements);
      for (int i = 0; i < kKeptElements; ++i) values[i] += noise[i];
      SK_RETURN_IF_ERROR(model_->AddGradient(
          tensor, {bench_.Upload(values).data(), DType::kFloat32, std::make_shared<int>()}));
    }
    SK_RETURN_IF_ERROR(model_->ClipGradientNorm(kAll, 5).status());
    const ParameterGroup group{"adam", {{"lr", 0.1}}, {0, 1}};
    SK_RETURN_IF_ERROR(model_->BeginStep({&group, 1}));
    tick_();
    SK_RETURN_IF_ERROR(model_->Track(absl::StrCat(sum_ += step + 1)));
    const bool early = step % 2 == 1;
    SK_RETURN_IF_ERROR(model_->FinishStep(early).status());
    SK_RETURN_IF_ERROR(model_->DropGradients(kAll));
    return early ? TrackANewWeight() : absl::OkStatus();
  }

  // A fault in here must undo the step, which has committed already.
  absl::Status TrackANewWeight() {
    SK_ASSIGN_OR_RETURN(const std::vector<float> weights, Read(0, Purpose::kOther));
    tick_();
    sum_ += static_cast<int>(std::abs(weights[0]) * 100);
    SK_RETURN_IF_ERROR(model_->Track(absl::StrCat(sum_)));
    return model_->Flush();
  }

  absl::StatusOr<std::vector<float>> Read(int tensor, Purpose purpose) {
    std::span<float> place = bench_.Upload(std::vector<float>(kKeptElements));
    if (Must(model_->IsSharded(tensor))) {
      SK_RETURN_IF_ERROR(model_->ReadWeights(tensor, place.data(), purpose));
    } else {
      SK_ASSIGN_OR_RETURN(const auto bytes, purpose == Purpose::kOther
                                                ? model_->Weights(tensor)
                                                : model_->WeightsOnStream(tensor));
      place = {reinterpret_cast<float*>(bytes.data()), kKeptElements};
    }
    return bench_.Read(place);
  }

  absl::Status Write(int tensor, const std::vector<float>& values) {
    if (Must(model_->IsSharded(tensor)))
      return model_->WriteWeights(tensor, bench_.Upload(values).data());
    SK_ASSIGN_OR_RETURN(const auto bytes, model_->Weights(tensor));
    bench_.Write(values, bytes.data());
    return absl::OkStatus();
  }

  Session& session_;
  std::unique_ptr<Model> model_;
  Workbench bench_;
  const std::function<void()> tick_;
  int sum_ = 0;
};

// Returns the final weights. The fault comes a random time after a random call of one trainer.
std::vector<float> Train(const ClusterShape& shape, int seed, Victim victim) {
  LocalCluster cluster(shape);
  Draw draw(seed);
  const int target = draw.Between(0, shape.members - 1);
  int calls = draw.Between(1, 3 * (kSteps - 2));
  const absl::Duration delay = absl::Microseconds(draw.Between(0, 3000));
  absl::Notification due;
  absl::Notification injected;
  std::jthread fault([&] {
    due.WaitForNotification();
    absl::SleepFor(delay);
    if (victim == Victim::kTrainer) cluster.sessions[target]->Abandon();
    if (victim == Victim::kWorker) cluster.workers[target] = nullptr;
    if (victim == Victim::kCoordinator) cluster.StartCoordinator(Address(cluster.address));
    injected.Notify();
  });
  std::vector<std::vector<float>> results(shape.members);
  OnEach(shape.members, [&](int rank) {
    const auto train = [&] {
      return Trainer(*cluster.sessions[rank], *cluster.trainer_devices[rank],
                     [&] {
                       if (rank == target && --calls == 0) due.Notify();
                       if (rank == target && calls == -3) injected.WaitForNotification();
                     })
          .Train(SpecAt(seed));
    };
    absl::StatusOr<std::vector<float>> weights = train();
    const bool dies = rank == target && (victim == Victim::kTrainer || victim == Victim::kWorker);
    ASSERT_EQ(weights.ok(), !dies) << weights.status();
    if (dies) {
      injected.WaitForNotification();
      if (victim == Victim::kWorker) cluster.StartWorker(rank);
      cluster.Connect(rank);
      weights = train();
    }
    results[rank] = Must(weights);
  });
  EXPECT_EQ(std::ranges::count(results, results[0]), shape.members);
  return results[0];
}

class KeepingTest : public testing::TestWithParam<ClusterShape> {};

TEST_P(KeepingTest, NoLossChangesABit) {
  for (int seed = 0; seed < 6 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const std::vector<float> expected = Train(GetParam(), seed, Victim::kNobody);
    EXPECT_EQ(Train(GetParam(), seed, Victim::kWorker), expected);
    EXPECT_EQ(Train(GetParam(), seed, seed == 5 ? Victim::kCoordinator : Victim::kTrainer),
              expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Clusters, KeepingTest,
                         testing::ValuesIn(std::vector<ClusterShape>{
                             {"shm", 2},
                             {"gloo", 3, "gloo"},
                             {"fake_random", 3, "nccl", fake::Timing::kRandom},
                             {"fake_late", 3, "nccl", fake::Timing::kLate},
                             {"fake_embedded", 2, "nccl", fake::Timing::kRandom, true}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
