// Units of arithmetic that a Stream runs in batches. Pointers are into the device's memory.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "common/dtype.h"
#include "worker/optimizers/rule.h"

namespace shardkeep {

// target = clamp(target * scale + addend, low, high). A scale of zero does not read the target,
// and a null addend is zeros. NaN stays NaN.
struct AccumulateTask {
  float* target;
  int64_t count;
  float scale;
  const float* addend = nullptr;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
};

// *result = the sum of the squares of the values.
struct SumSquaresTask {
  const float* values;
  int64_t count;
  double* result;
};

// One fused pass: scale the gradient, apply the rule, and round to the weights' type.
struct UpdateTask {
  Rule rule;
  int64_t count;
  const float* gradient;
  float gradient_scale;  // Zero does not read the gradient.
  DType dtype;
  void* weights;
  // Half-precision weights are updated in `master`. A weight that is not its master's rounding has
  // been set by the trainer, and replaces it. Null for float32.
  float* master;
  std::array<float*, kMaxMoments> moments;
};

}  // namespace shardkeep
