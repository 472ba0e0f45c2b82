#pragma once

#include "worker/step/sequencer.h"

namespace shardkeep {

// The Sequencer for CPUs, whose collectives block only their own thread. So its sync rounds are
// all-reduces, and it follows the schedule without first asking whether its peers are there.
class CpuSequencer final : public Sequencer {
 public:
  using Sequencer::Sequencer;

  absl::Status Fetch(const v1::TrainerMessage& request) override {
    gathers_.Note(request.fetch().bucket());
    return FollowSchedule(request);
  }

  absl::Status BeginSync() override {
    if (std::exchange(syncing_, true)) return absl::OkStatus();
    SK_RETURN_IF_ERROR(plane_.gatherer().Drain());
    return exit_barrier_.Begin();
  }

  absl::StatusOr<std::optional<SyncHeader>> Sync(SyncHeader own, bool /*blocking*/) override {
    SK_RETURN_IF_ERROR(JoinGathers(gathers_.Tick()));
    if (own.with_gradients() == 0) plane_.reducer().Measure(own);
    SK_RETURN_IF_ERROR(plane_.reducer().Share(own));
    return own;
  }

  absl::Status BeforeReduction() override { return JoinGathers(gathers_.Tick()); }
};

}  // namespace shardkeep
