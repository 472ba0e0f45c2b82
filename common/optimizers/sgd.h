#pragma once

#include "common/optimizers/options.h"

namespace shardkeep {

// Stochastic gradient descent with momentum, dampening and Nesterov's variant, as in torch.optim.
class SgdRule {
 public:
  SgdRule(Options& options, const History& history)
      : slope_(options),
        rate_(static_cast<float>(options.Number("lr", 1e-3))),
        momentum_(static_cast<float>(options.Number("momentum", 0))),
        intake_(static_cast<float>(1 - options.Number("dampening", 0))),
        nesterov_(options.Flag("nesterov")) {
    if (history.moments == 0) intake_ = 1;  // The first gradient becomes the velocity, undamped.
  }

  SK_KERNEL int moments() const { return momentum_ != 0 ? 1 : 0; }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    V step = slope_.Of(weight, gradient);
    if (momentum_ != 0) {
      V& velocity = moments[0];
      velocity = velocity * V(momentum_) + step * V(intake_);
      step = nesterov_ ? step + velocity * V(momentum_) : velocity;
    }
    weight = weight - step * V(rate_);
  }

 private:
  Slope slope_;
  float rate_;
  float momentum_;
  float intake_;
  bool nesterov_;
};

}  // namespace shardkeep
