#pragma once

#include <span>

#include "worker/protocol/exit_barrier.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/data_plane.h"

namespace shardkeep {

// A sync round among all parts of a model, such as its pipeline stages. It follows a sync round
// within each part, and its sums travel through the vote tree.
class CrossStageSync {
 public:
  struct Findings {
    bool overflow = false;  // Some gradient is not finite.
    double joint_norm = 0;
  };

  CrossStageSync(const ModelSpec& spec, DataPlane& plane, ExitBarrier& exit_barrier,
                 Timeline& timeline)
      : spec_(spec), plane_(plane), exit_barrier_(exit_barrier), timeline_(timeline) {}

  // Turns a part's `totals` into the model's: its counts become those of all members, and its
  // squares those of whole tensors. `chosen` is this member's tensors for the joint norm.
  absl::StatusOr<Findings> Sync(SyncHeader& totals, std::span<const int> chosen);

 private:
  void WarnIfDiverging(int tensor, double own_squares, double mean_squares);

  const ModelSpec& spec_;
  DataPlane& plane_;
  ExitBarrier& exit_barrier_;
  Timeline& timeline_;
  bool has_warned_ = false;
};

}  // namespace shardkeep
