#pragma once

#include "worker/optimizers/options.h"

namespace shardkeep {

// Stochastic gradient descent with momentum, dampening and Nesterov's variant, as in torch.optim.
class SgdRule {
 public:
  SgdRule(Options& options, const History& history)
      : rate_(static_cast<float>(options.Number("lr", 1e-3))),
        decay_(static_cast<float>(options.Number("weight_decay", 0))),
        momentum_(static_cast<float>(options.Number("momentum", 0))),
        intake_(static_cast<float>(1 - options.Number("dampening", 0))),
        sign_(options.Flag("maximize") ? -1 : 1),
        nesterov_(options.Flag("nesterov")) {
    if (history.moments == 0) intake_ = 1;  // The first gradient becomes the velocity, undamped.
  }

  SK_KERNEL int moments() const { return momentum_ != 0 ? 1 : 0; }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    V step = gradient * V(sign_);
    if (decay_ != 0) step = step + weight * V(decay_);
    if (momentum_ != 0) {
      V& velocity = moments[0];
      velocity = velocity * V(momentum_) + step * V(intake_);
      step = nesterov_ ? step + velocity * V(momentum_) : velocity;
    }
    weight = weight - step * V(rate_);
  }

 private:
  float rate_;
  float decay_;
  float momentum_;
  float intake_;
  float sign_;
  bool nesterov_;
};

}  // namespace shardkeep
