#pragma once

#include <optional>

#include "worker/protocol/gather_schedule.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// One vote that changes state, from the moment at which all members have met for it.
class Commit {
 public:
  // `totals` is that meeting's, and `next` what the commit would leave beside the tensors.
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

  // Prepares this member and its twin, and votes. `gathers` are the next step's, if it is the
  // first.
  absl::StatusOr<v1::Decision> Decide(GatherSchedule::Gathers gathers);
  // Says how it has ended.
  Outcome Describe(const v1::Decision& decision, v1::Stepped& stepped) const;
  // Starts the update and the broadcast. The gate opens at `version` behind them.
  absl::Status Apply(const v1::Decision& decision, ShardVersion version);

 private:
  // The result is an objection, and the status a fault.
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
