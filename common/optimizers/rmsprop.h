#pragma once

#include "common/optimizers/options.h"

namespace shardkeep {

// RMSprop, as in torch.optim. Its moments are the mean square, the mean if it is centered, and the
// velocity if it has momentum.
class RmspropRule {
 public:
  RmspropRule(Options& options, const History& /*history*/)
      : slope_(options),
        rate_(static_cast<float>(options.Number("lr", 1e-2))),
        keep_(static_cast<float>(options.Number("alpha", 0.99))),
        intake_(static_cast<float>(1 - options.Number("alpha", 0.99))),
        epsilon_(static_cast<float>(options.Number("eps", 1e-8))),
        momentum_(static_cast<float>(options.Number("momentum", 0))),
        centered_(options.Flag("centered")) {}

  SK_KERNEL int moments() const { return 1 + (centered_ ? 1 : 0) + (momentum_ != 0 ? 1 : 0); }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    const V slope = slope_.Of(weight, gradient);
    moments[0] = moments[0] * V(keep_) + slope * V(intake_) * slope;
    V variance = moments[0];
    if (centered_) {
      moments[1] = moments[1] + (slope - moments[1]) * V(intake_);
      variance = variance - moments[1] * moments[1];
    }
    V step = slope / (Sqrt(variance) + V(epsilon_));
    // A GPU keeps the moments in registers only if every index is a constant.
    if (momentum_ != 0 && centered_) step = moments[2] = moments[2] * V(momentum_) + step;
    if (momentum_ != 0 && !centered_) step = moments[1] = moments[1] * V(momentum_) + step;
    weight = weight - step * V(rate_);
  }

 private:
  Slope slope_;
  float rate_;
  float keep_;
  float intake_;
  float epsilon_;
  float momentum_;
  bool centered_;
};

}  // namespace shardkeep
