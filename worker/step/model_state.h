#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>

#include "worker/checkpoint/saver.h"
#include "worker/state/shard_set.h"
#include "worker/step/generation_scope.h"

namespace shardkeep {

// What a worker holds of a model across generations. Only the model's thread uses it.
struct ModelState {
  ModelState(const WorkerOptions& options, Telemetry& telemetry)
      : lifecycle(options.rank), saver(options, telemetry) {}

  // Returns null while this worker is not in the layout.
  std::shared_ptr<ShardSet> shards() const {
    return std::static_pointer_cast<ShardSet>(lifecycle.current());
  }

  // Starts a checkpoint of the shards at `version`, on all members together.
  absl::Status BeginSave(const v1::Save& save, GenerationScope& scope, ShardVersion version,
                         Reply reply) {
    DataPlane& plane = *scope.data_plane();
    return saver.Begin(save, {spec, plane.members(), plane.shards().own, version, kept},
                       std::bind_front(&DataPlane::VoteAmongAll, &plane), scope.stop_token(),
                       std::move(reply));
  }

  ModelSpec spec;
  ShardLifecycle lifecycle;
  Saver saver;
  std::atomic<bool> kept = false;  // Whether the model survives faults. Any thread may read it.
  // What to tell the coordinator, if the generation is being ended on purpose.
  std::optional<v1::RecoverRequest::Fault> planned;
  // The arena that the trainer was last given, which may have been freed, and its plan's digest.
  std::weak_ptr<Buffer> trainers_arena;
  uint64_t trainers_plan = 0;
  // Every fence that the trainer was ever given. It records them until it hears of a recovery, and
  // CUDA destroys an event for all processes when its exporter does.
  std::set<std::shared_ptr<Fences>> trainers_fences;
  int64_t saved_steps = 0;  // The last checkpoint's step when this generation began.
};

}  // namespace shardkeep
