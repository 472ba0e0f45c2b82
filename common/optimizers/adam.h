#pragma once

#include <cmath>

#include "common/optimizers/options.h"

namespace shardkeep {

// Adam and AdamW with AMSGrad, as in torch.optim.
class AdamRule {
 public:
  enum class Decay { kInGradient, kDecoupled };

  AdamRule(Options& options, const History& history, Decay kind) {
    const bool decoupled = kind == Decay::kDecoupled;
    const double rate = options.Number("lr", 1e-3);
    const double beta1 = options.Fraction("beta1", 0.9);
    const double beta2 = options.Fraction("beta2", 0.999);
    const double decay = options.Number("weight_decay", decoupled ? 1e-2 : 0);
    const auto count = static_cast<double>(history.updates + 1);
    sign_ = options.Flag("maximize") ? -1 : 1;
    amsgrad_ = options.Flag("amsgrad");
    epsilon_ = static_cast<float>(options.Number("eps", 1e-8));
    decay_ = static_cast<float>(decoupled ? 0 : decay);
    shrink_ = static_cast<float>(decoupled ? 1 - rate * decay : 1);
    mean_intake_ = static_cast<float>(1 - beta1);
    square_keep_ = static_cast<float>(beta2);
    square_intake_ = static_cast<float>(1 - beta2);
    rate_ = static_cast<float>(rate / (1 - std::pow(beta1, count)));
    root_correction_ = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, count)));
  }

  SK_KERNEL int moments() const { return amsgrad_ ? 3 : 2; }

  template <typename V>
  SK_KERNEL void Apply(V& weight, const V& gradient, V* moments) const {
    V& mean = moments[0];
    V& square = moments[1];
    V slope = gradient * V(sign_);
    if (decay_ != 0) slope = slope + weight * V(decay_);
    mean = mean + (slope - mean) * V(mean_intake_);
    square = square * V(square_keep_) + slope * V(square_intake_) * slope;
    if (amsgrad_) moments[2] = Max(moments[2], square);
    const V spread = Sqrt(amsgrad_ ? moments[2] : square) * V(root_correction_) + V(epsilon_);
    weight = weight * V(shrink_) - mean * V(rate_) / spread;
  }

 private:
  float sign_;
  bool amsgrad_;
  float epsilon_;
  float decay_;
  float shrink_;
  float mean_intake_;
  float square_keep_;
  float square_intake_;
  float rate_;
  float root_correction_;
};

}  // namespace shardkeep
