#pragma once

#include <optional>
#include <span>

#include "worker/protocol/gather_schedule.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Runs a part's sync rounds, and places its gathers between them and the reductions, so that all
// members issue their collectives in one order. Only the model's thread uses it.
class Sequencer {
 public:
  Sequencer(DataPlane& plane, ExitBarrier& exit_barrier, const TrainerEndpoint& trainer)
      : plane_(plane), exit_barrier_(exit_barrier), trainer_(trainer) {}
  virtual ~Sequencer() = default;

  // Serves a valid Fetch that may wait for the other members.
  virtual absl::Status Fetch(const v1::TrainerMessage& request) = 0;

  // Begins a sync round, unless one has begun. The gathers that lead up to it are part of it.
  virtual absl::Status BeginSync() = 0;
  // Sums `own` over all members. Unless it is `blocking`, it may time out and return nothing. The
  // sync round then stays open.
  virtual absl::StatusOr<std::optional<SyncHeader>> Sync(SyncHeader own, bool blocking) = 0;
  // Call this between Sync and EndSync, before each reduction.
  virtual absl::Status BeforeReduction() = 0;
  virtual void EndSync() { syncing_ = false; }

  // Joins the other members' gathers while this member's trainer is busy elsewhere.
  virtual absl::Status StandBy(bool /*postponing*/) { return absl::OkStatus(); }
  // Overwrites the arena's weights with the owners'. Returns false if not all members can join.
  virtual absl::StatusOr<bool> RefreshWeights() { return false; }
  // Whether the trainer may leave its waits for collectives to its stream.
  virtual bool waits_on_stream() const { return false; }

  // At an update, these fill in this member's header and ballot, and take the agreed results.
  virtual void Review(SyncHeader& /*own*/) const {}
  GatherSchedule::Gathers TakeWanted() { return gathers_.TakeWanted(); }
  virtual void BeginStep(const GatherSchedule::Gathers& agreed, SyncHeader& /*totals*/) {
    gathers_.BeginStep(agreed);
  }

 protected:
  // Gathers buckets that this trainer has not asked for.
  absl::Status JoinGathers(std::span<const int> buckets);
  // Serves the request by the schedule's next gathers, or alone if it is not on the schedule now.
  absl::Status FollowSchedule(const v1::TrainerMessage& request);
  void FetchAlone(const v1::TrainerMessage& request);
  // Gathers a bucket, and tells the trainer when it is done or, if `queued` is set, at once.
  absl::Status GatherForTrainer(const v1::Fetch& fetch, bool queued);

  DataPlane& plane_;
  ExitBarrier& exit_barrier_;
  const TrainerEndpoint& trainer_;
  GatherSchedule gathers_;
  bool syncing_ = false;
};

}  // namespace shardkeep
