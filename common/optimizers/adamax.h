#pragma once

#include <cmath>

#include "common/optimizers/options.h"

namespace shardkeep {

// Adamax, as in torch.optim. Its moments are the mean and the largest gradient. Epsilon is added
// to the new gradient, or with `eps_on_peak` to the old largest, as in Paddle.
class AdamaxRule {
 public:
  AdamaxRule(Options& options, const History& history) : slope_(options) {
    const double beta1 = options.Fraction("beta1", 0.9);
    const auto count = static_cast<double>(history.updates + 1);
    rate_ = static_cast<float>(options.Number("lr", 2e-3) / (1 - std::pow(beta1, count)));
    mean_intake_ = static_cast<float>(1 - beta1);
    peak_keep_ = static_cast<float>(options.Fraction("beta2", 0.999));
    const auto epsilon = static_cast<float>(options.Number("eps", 1e-8));
    (options.Flag("eps_on_peak") ? peak_epsilon_ : slope_epsilon_) = epsilon;
  }

  SK_KERNEL static int moments() { return 2; }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    V& mean = moments[0];
    V& peak = moments[1];
    const V slope = slope_.Of(weight, gradient);
    mean = mean + (slope - mean) * V(mean_intake_);
    peak = Max(peak * V(peak_keep_) + V(peak_epsilon_),
               Max(slope, slope * V(-1.0F)) + V(slope_epsilon_));
    weight = weight - mean * V(rate_) / peak;
  }

 private:
  Slope slope_;
  float rate_;
  float mean_intake_;
  float peak_keep_;
  float peak_epsilon_ = 0;
  float slope_epsilon_ = 0;
};

}  // namespace shardkeep
