#pragma once

#include <optional>

#include "worker/protocol/gather_schedule.h"
#include "worker/protocol/sync_header.h"
#include "worker/step/model_state.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Prepares, votes on and applies one commit, once all members have reached it.
class Commit {
 public:
  // `totals` is from the sync round before it, and `next` is the progress that it would store.
  Commit(const WorkerOptions& options, Timeline& timeline, ModelState& model,
         GenerationScope& scope, const TrainerEndpoint& trainer, const v1::Step& step,
         SyncHeader& totals, ShardStore::Progress next)
      : options_(options),
        timeline_(timeline),
        spec_(model.spec),
        lifecycle_(model.lifecycle),
        scope_(scope),
        plane_(*scope.data_plane()),
        trainer_(trainer),
        shards_(plane_.shards()),
        step_(step),
        totals_(totals),
        next_(std::move(next)) {}

  // Prepares both shards, and votes. The first member's `gathers` become the next step's schedule.
  // With `arenas_alike`, the vote is refused if it shows that the members' weights differ.
  absl::StatusOr<v1::Decision> Decide(GatherSchedule::Gathers gathers, bool arenas_alike);
  // Describes the decision for the trainer, and returns it for the metrics.
  Outcome Describe(const v1::Decision& decision, v1::Stepped& stepped) const;
  // Starts the update and the broadcast. Readers get `version` once the update is done.
  absl::Status Apply(const v1::Decision& decision, ShardVersion version);

 private:
  // Returns this member's objection to the step, if it has one. A failed status is a fault.
  absl::StatusOr<std::optional<v1::Error>> Prepare();
  absl::StatusOr<v1::Decision> Vote(v1::Ballot ballot, Span& span);
  std::vector<int> BucketsWithGradients() const;
  std::vector<int> BucketsWithResults() const;
  // Returns the words of a tensor in the arena, or none if it has no place there.
  std::span<const float> WordsOf(int tensor) const;
  // Returns checksums of both ends of every tensor, where most writes show.
  std::vector<double> SampleWeights();
  // Compares all of the tensors that some trainer has written, and names one that differs.
  absl::StatusOr<std::optional<v1::Error>> CompareWritten();
  absl::Status Broadcast(ShardVersion version);

  const WorkerOptions& options_;
  Timeline& timeline_;
  const ModelSpec& spec_;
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
