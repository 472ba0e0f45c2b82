#pragma once

#include "common/optimizers/options.h"

namespace shardkeep {

// Adagrad, as in torch.optim. Its moment is the sum of squares.
class AdagradRule {
 public:
  AdagradRule(Options& options, const History& history) : slope_(options) {
    const double slowing = 1 + static_cast<double>(history.updates) * options.Number("lr_decay", 0);
    const double initial = options.Number("initial_accumulator_value", 0);
    rate_ = static_cast<float>(options.Number("lr", 1e-2) / slowing);
    initial_ = static_cast<float>(history.moments == 0 ? initial : 0);
    epsilon_ = static_cast<float>(options.Number("eps", 1e-10));
  }

  SK_KERNEL static int moments() { return 1; }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    V& sum = moments[0];
    const V slope = slope_.Of(weight, gradient);
    sum = sum + V(initial_) + slope * slope;
    weight = weight - slope * V(rate_) / (Sqrt(sum) + V(epsilon_));
  }

 private:
  Slope slope_;
  float rate_;
  float initial_;
  float epsilon_;
};

}  // namespace shardkeep
