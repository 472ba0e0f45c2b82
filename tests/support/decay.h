#pragma once

#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/support/local_cluster.h"
#include "tests/support/workbench.h"

namespace shardkeep {

// A trainer whose gradients are its weights, as it has read them. So any wrong read shows in the
// result, which is the same for any number of members. Its steps never wait for the device.
class Decay {
 public:
  static ModelSpec Spec(Level level, DType dtype = DType::kFloat32, int64_t elements = 960,
                        int layers = 12) {
    ModelSpec spec{.level = level, .bucket_cap = elements};
    for (int layer = 0; layer < layers; ++layer) {
      spec.tensors.push_back({absl::StrCat(layer), {elements}, dtype});
    }
    return spec;
  }

  // Returns the weights that one member on a CPU has after so many steps.
  static std::vector<float> Reference(const ModelSpec& spec, int steps) {
    const LocalCluster cluster({"cpu", 1});
    Decay alone(cluster, 0, spec);
    EXPECT_OK(alone.Open());
    EXPECT_OK(alone.TrainTo(steps));
    return Must(alone.Weights());
  }

  Decay(const LocalCluster& cluster, int rank, ModelSpec spec)
      : session_(*cluster.sessions[rank]),
        spec_(std::move(spec)),
        bench_(*cluster.trainer_devices[rank],
               cluster.trainer_devices[rank]->BorrowStream(nullptr)),
        all_(spec_.tensors.size()) {
    std::iota(all_.begin(), all_.end(), 0);
    for (const int tensor : all_) copies_.push_back(bench_.Upload(InitialValues(tensor)));
  }

  Model& model() { return *model_; }
  Workbench& bench() { return bench_; }

  absl::Status Open(const Arrangement& arrangement = {}) {
    SK_ASSIGN_OR_RETURN(model_, session_.OpenPart(spec_, arrangement));
    for (const int tensor : all_) {
      if (Must(model_->IsSharded(tensor))) {
        SK_RETURN_IF_ERROR(model_->WriteWeights(tensor, copies_[tensor].data()));
      } else {
        SK_ASSIGN_OR_RETURN(const auto home, model_->Weights(tensor));
        bench_.stream().Copy(copies_[tensor], home.data());
      }
    }
    return model_->Start();
  }

  absl::Status Keep() {
    if (!model_->inherited()) SK_RETURN_IF_ERROR(model_->Keep({.elastic = true}));
    return model_->Resume().status();
  }

  absl::Status Forward(Purpose purpose = Purpose::kForward) {
    for (const int tensor : all_) {
      SK_RETURN_IF_ERROR(Read(tensor, purpose));
      after_each_layer();
    }
    return absl::OkStatus();
  }

  absl::Status Backward() {
    for (auto tensor = static_cast<int>(all_.size()); tensor-- > 0;) {
      if (Must(model_->IsSharded(tensor))) SK_RETURN_IF_ERROR(Read(tensor, Purpose::kBackward));
      SK_RETURN_IF_ERROR(model_->AddGradient(
          tensor, {copies_[tensor].data(), spec_.tensors[tensor].dtype, gradients}));
      after_each_layer();
    }
    return model_->EndBackward();
  }

  absl::Status Update() {
    const ParameterGroup group{"adam", {{"lr", 0.1}, {"eps", 1}}, all_};
    SK_RETURN_IF_ERROR(model_->Step({&group, 1}).status());
    return model_->DropGradients(all_);
  }

  // It goes on after a fault, if the model is kept.
  absl::Status TrainTo(int steps) {
    while (model_->committed_steps() < steps) {
      absl::Status status = Forward();
      if (status.ok()) status = Backward();
      if (status.ok()) status = Update();
      if (!status.ok() && model_->interrupted()) status = model_->Resume().status();
      SK_RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> Weights(Purpose purpose = Purpose::kOther) {
    SK_RETURN_IF_ERROR(Forward(purpose));
    std::vector<float> values;
    for (const int tensor : all_) {
      const std::vector<std::byte> bytes = bench_.Read(copies_[tensor]);
      for (int64_t i = 0; i < spec_.tensors[tensor].elements(); ++i) {
        values.push_back(
            spec_.tensors[tensor].dtype == DType::kFloat32
                ? reinterpret_cast<const float*>(bytes.data())[i]
                : static_cast<float>(reinterpret_cast<const BFloat16*>(bytes.data())[i]));
      }
    }
    return values;
  }

  std::function<void()> after_each_layer = [] {};
  // The client holds a copy of this for each gradient that it keeps on the device.
  const std::shared_ptr<const void> gradients = std::make_shared<int>();

 private:
  std::vector<std::byte> InitialValues(int tensor) const {
    const TensorSpec& spec = spec_.tensors[tensor];
    std::vector<std::byte> bytes;
    const int64_t width = SizeOf(spec.dtype);
    bytes.resize(spec.elements() * width);
    for (int64_t i = 0; i < spec.elements(); ++i) {
      const float value = std::sin(static_cast<float>(i + int64_t{1000} * tensor));
      const BFloat16 half = BFloat16::From(value);
      std::memcpy(&bytes[i * width], width == 4 ? static_cast<const void*>(&value) : &half, width);
    }
    return bytes;
  }

  absl::Status Read(int tensor, Purpose purpose) {
    if (Must(model_->IsSharded(tensor))) {
      return model_->ReadWeights(tensor, copies_[tensor].data(), purpose);
    }
    SK_ASSIGN_OR_RETURN(const auto home, purpose == Purpose::kForward
                                             ? model_->WeightsOnStream(tensor)
                                             : model_->Weights(tensor));
    bench_.stream().Copy(home, copies_[tensor].data());
    return absl::OkStatus();
  }

  Session& session_;
  const ModelSpec spec_;
  std::unique_ptr<Model> model_;
  Workbench bench_;
  std::vector<int> all_;
  std::vector<std::span<std::byte>> copies_;
};

// Returns a cluster whose members have a GPU each.
inline ClusterShape OnGpus(int members, bool embedded = true) {
  return {"gpus", members, "nccl", fake::Timing::kRandom, embedded};
}

inline std::string NameOfLevel(const testing::TestParamInfo<Level>& named) {
  return std::string(NameOf(named.param));
}

inline constexpr std::array kLevels = {Level::kOs, Level::kOsG, Level::kPGOs};

inline void ExpectClose(const std::vector<float>& actual, const std::vector<float>& expected,
                        double tolerance = 1e-5) {
  ASSERT_EQ(actual.size(), expected.size());
  const auto near = [&](float a, float b) { return std::abs(a - b) <= tolerance; };
  const auto [own, other] = std::ranges::mismatch(actual, expected, near);
  EXPECT_TRUE(own == actual.end())
      << *own << " against " << *other << " at " << own - actual.begin();
}

}  // namespace shardkeep
