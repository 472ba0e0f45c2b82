// Fits y = w·x + b with the C++ client. Each rank draws its own samples.
//
//   shardkeep run -n 2 linear_regression
#include <array>
#include <cstdio>
#include <random>

#include "client/session.h"
#include "common/status.h"

namespace {

constexpr int kFeatures = 64;
constexpr int kBatch = 32;
constexpr int kSteps = 300;
constexpr int kWeight = 0;  // The tensors' places in the spec.
constexpr int kBias = 1;

using Vector = std::array<float, kFeatures>;

struct Pass {
  double loss = 0;
  Vector weight_gradient{};
  float bias_gradient = 0;
};

// The function to learn has w[i] = i / 64 and b = 3.
Pass ForwardAndBackward(const float* weight, float bias, std::mt19937& random) {
  Pass pass;
  std::normal_distribution<float> normal;
  for (int sample = 0; sample < kBatch; ++sample) {
    Vector x;
    float error = bias - 3;
    for (int i = 0; i < kFeatures; ++i) {
      x[i] = normal(random);
      error += (weight[i] - static_cast<float>(i) / kFeatures) * x[i];
    }
    pass.loss += error * error / kBatch;
    for (int i = 0; i < kFeatures; ++i) pass.weight_gradient[i] += 2 * error * x[i] / kBatch;
    pass.bias_gradient += 2 * error / kBatch;
  }
  return pass;
}

absl::Status Train() {
  SK_ASSIGN_OR_RETURN(const auto session, shardkeep::Session::Connect());
  if (session->device() != "cpu") return shardkeep::Refused("this example computes on the CPU.");
  SK_ASSIGN_OR_RETURN(
      const auto model,
      session->Open({.name = "linear", .tensors = {{"w", {kFeatures}}, {"b", {}}}}));
  SK_RETURN_IF_ERROR(model->Start());  // The arena starts as zeros, which will do here.

  const std::vector<int> all = {kWeight, kBias};
  const std::array<shardkeep::ParameterGroup, 1> groups = {
      {{"sgd", {{"lr", 0.02}, {"momentum", 0.9}}, all}}};
  std::mt19937 random(session->rank());
  for (int step = 0; step <= kSteps; ++step) {
    // Each waits only for the part of the last step's broadcast that it needs.
    SK_ASSIGN_OR_RETURN(const auto weight, model->Weights(kWeight));
    SK_ASSIGN_OR_RETURN(const auto bias, model->Weights(kBias));
    const Pass pass = ForwardAndBackward(reinterpret_cast<const float*>(weight.data()),
                                         *reinterpret_cast<const float*>(bias.data()), random);
    SK_RETURN_IF_ERROR(model->AddGradient(kBias, {&pass.bias_gradient}));
    SK_RETURN_IF_ERROR(model->AddGradient(kWeight, {pass.weight_gradient.data()}));
    SK_RETURN_IF_ERROR(model->EndBackward());

    SK_RETURN_IF_ERROR(model->ClipGradientNorm(all, 5.0).status());
    SK_RETURN_IF_ERROR(model->Step(groups).status());
    SK_RETURN_IF_ERROR(model->DropGradients(all));
    SK_RETURN_IF_ERROR(session->Record(kBatch, 0, pass.loss));
    if (session->rank() == 0 && step % 50 == 0) std::printf("step %3d  loss %g\n", step, pass.loss);
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Train();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
