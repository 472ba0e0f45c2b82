#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>

#include "worker/checkpoint/saver.h"
#include "worker/state/shard_set.h"
#include "worker/step/generation_scope.h"

namespace shardkeep {

// All of a model on one worker that outlives a generation. It belongs to the model's thread.
struct ModelState {
  ModelState(const WorkerOptions& options, Telemetry& telemetry)
      : lifecycle(options.rank), saver(options, telemetry) {}

  // Null while this worker is not in the layout.
  std::shared_ptr<ShardSet> shards() const {
    return std::static_pointer_cast<ShardSet>(lifecycle.current());
  }

  // Starts a checkpoint of the shards at `version`, on all members together.
  absl::Status BeginSave(const v1::Save& save, GenerationScope& scope, ShardVersion version,
                         Reply reply) {
    DataPlane& plane = *scope.data_plane();
    return saver.Begin(save, {spec, plane.members(), plane.shards().own, version},
                       std::bind_front(&DataPlane::VoteAmongAll, &plane), scope.stop_token(),
                       std::move(reply));
  }

  ModelSpec spec;
  ShardLifecycle lifecycle;
  Saver saver;
  std::atomic<bool> kept = false;  // Whether faults are outlived. Any thread may read it.
  // Set when a generation is ended on purpose: what to tell the coordinator.
  std::optional<v1::RecoverRequest::Fault> planned;
  // What the trainer was last given. Its buffer may be gone.
  std::weak_ptr<Buffer> trainers_arena;
  uint64_t trainers_plan = 0;  // The digest.
  // All that it has ever been given. It records them until it hears of a recovery, and CUDA's
  // events die with their exporter.
  std::set<std::shared_ptr<Fences>> trainers_fences;
  int64_t saved_steps = 0;  // As the present generation began with.
};

}  // namespace shardkeep
