#pragma once

#include <span>

#include "worker/agenda.h"
#include "worker/step_context.h"

namespace shardkeep {

// The meeting of all parts of a model, which follows one of each part. Its sums take the vote tree.
class Plenary {
 public:
  struct Findings {
    bool overflow = false;  // Some gradient is not finite.
    double joint_norm = 0;
  };

  explicit Plenary(const StepContext& context) : context_(context) {}

  // Turns a part's `totals` into the model's: its counts become those of all members, and its
  // squares those of whole tensors. `chosen` is this member's tensors for the joint norm.
  absl::StatusOr<Findings> Meet(Agenda& totals, std::span<const int> chosen);

 private:
  void WarnIfDiverging(int tensor, double own_squares, double mean_squares);

  const StepContext& context_;
  bool has_warned_ = false;
};

}  // namespace shardkeep
