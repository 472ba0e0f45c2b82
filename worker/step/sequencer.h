#pragma once

#include <optional>
#include <span>

#include "worker/protocol/gather_schedule.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Holds a part's meetings, and puts its gathers between them and the reductions, so that all
// members issue their collectives in one order. It belongs to the model's thread.
class Sequencer {
 public:
  virtual ~Sequencer() = default;

  // Serves a valid Fetch that may wait for the other members.
  virtual absl::Status Fetch(const v1::TrainerMessage& request) = 0;

  // Does nothing if the meeting has begun. The gathers that lead up to it are part of it.
  virtual absl::Status BeginSync() = 0;
  // Sums `own` over all members. Unless the member is `patient`, it may get nothing, and the
  // meeting is then still to come.
  virtual absl::StatusOr<std::optional<SyncHeader>> Sync(SyncHeader own, bool blocking) = 0;
  // Between those two calls, before each reduction of a round.
  virtual absl::Status BeforeReduction() = 0;
  virtual void EndSync() { syncing_ = false; }

  // Takes the turn of a trainer that is away, if other members may need this one's weights
  // meanwhile.
  virtual absl::Status StandBy(bool /*postponing*/) { return absl::OkStatus(); }
  // Overwrites the arena's weights with the owners'. False if the members cannot do that together.
  virtual absl::StatusOr<bool> RefreshWeights() { return false; }
  // Whether the trainer may leave its waits for collectives to its stream.
  virtual bool waits_on_stream() const { return false; }

  // For an update: this member's part of its meeting and of its ballot, and what they have come to.
  virtual void Review(SyncHeader& /*own*/) const {}
  GatherSchedule::Gathers TakeWanted() { return gathers_.TakeWanted(); }
  virtual void BeginStep(const GatherSchedule::Gathers& agreed, SyncHeader& /*totals*/) {
    gathers_.BeginStep(agreed);
  }

 protected:
  Sequencer(DataPlane& plane, ExitBarrier& exit_barrier, const TrainerEndpoint& trainer)
      : plane_(plane), exit_barrier_(exit_barrier), trainer_(trainer) {}

  // Gathers buckets that this trainer has not asked for.
  absl::Status JoinGathers(std::span<const int> buckets);
  // Serves the request in the schedule's next gathers, or without the other members if it is not
  // due.
  absl::Status FollowSchedule(const v1::TrainerMessage& request);
  void FetchAlone(const v1::TrainerMessage& request);
  // Tells the trainer when it is done or, if it is to be `queued`, at once.
  absl::Status GatherForTrainer(const v1::Fetch& fetch, bool queued);

  DataPlane& plane_;
  ExitBarrier& exit_barrier_;
  const TrainerEndpoint& trainer_;
  GatherSchedule gathers_;
  bool syncing_ = false;
};

}  // namespace shardkeep
