#pragma once

#include <optional>

#include "worker/protocol/gather_schedule.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Prepares, votes on and applies one commit, once all members have reached it.
class Commit {
 public:
  // `totals` is from the sync round before it, and `next` is the progress that it would store.
  Commit(const WorkerOptions& options, Timeline& timeline, ShardLifecycle& lifecycle,
         GenerationScope& scope, const TrainerEndpoint& trainer, const v1::Step& step,
         SyncHeader& totals, ShardStore::Progress next)
      : options_(options),
        timeline_(timeline),
        lifecycle_(lifecycle),
        scope_(scope),
        plane_(*scope.data_plane()),
        trainer_(trainer),
        shards_(plane_.shards()),
        step_(step),
        totals_(totals),
        next_(std::move(next)) {}

  // Prepares both shards, and votes. The first member's `gathers` become the next step's schedule.
  absl::StatusOr<v1::Decision> Decide(GatherSchedule::Gathers gathers);
  // Describes the decision for the trainer, and returns it for the metrics.
  Outcome Describe(const v1::Decision& decision, v1::Stepped& stepped) const;
  // Starts the update and the broadcast. Readers get `version` once the update is done.
  absl::Status Apply(const v1::Decision& decision, ShardVersion version);

 private:
  // Returns this member's objection to the step, if it has one. A failed status is a fault.
  absl::StatusOr<std::optional<v1::Error>> Prepare();
  absl::StatusOr<v1::Decision> Vote(v1::Ballot ballot, Span& span);
  std::vector<int> BucketsWithGradients() const;
  absl::Status Broadcast(ShardVersion version);

  const WorkerOptions& options_;
  Timeline& timeline_;
  ShardLifecycle& lifecycle_;
  GenerationScope& scope_;
  DataPlane& plane_;
  const TrainerEndpoint& trainer_;
  ShardSet& shards_;
  const v1::Step& step_;
  SyncHeader& totals_;
  const ShardStore::Progress next_;
};

}  // namespace shardkeep
