#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>

#include "worker/checkpoint/saver.h"
#include "worker/feed/publisher.h"
#include "worker/state/shard_set.h"
#include "worker/step/generation_scope.h"

namespace shardkeep {

// Ends a generation in which nothing has failed, to change the members or the policy. It is what
// the coordinator is told.
using PlannedEnd = v1::RecoverRequest::Fault;

inline PlannedEnd EndFor(const std::string& cause) {
  PlannedEnd end;
  end.set_planned(true);
  end.set_cause(cause);
  return end;
}

// What a worker holds of a model across generations. Only the model's thread uses it.
struct ModelState {
  ModelState(const WorkerOptions& options, Telemetry& telemetry)
      : lifecycle(options.rank), saver(options, telemetry), publisher(telemetry, options.timeout) {}

  // Returns null while this worker is not in the layout.
  std::shared_ptr<ShardSet> shards() const {
    return std::static_pointer_cast<ShardSet>(lifecycle.current());
  }

  // Notes who holds `shards`, in a layout that has just been connected.
  void Describe(ShardSet& shards, const ModelMembers& holders) {
    const PeerGroup& group = holders.everyone();
    shards.owners = {group.self};
    const auto twin_of = std::ranges::find(group.twins, group.self);
    if (twin_of != group.twins.end()) shards.owners.push_back(twin_of - group.twins.begin());
    std::erase_if(members,
                  [&](const auto& old) { return old.first != lifecycle.stored_generation(); });
    members.insert_or_assign(ToWire(group.generation), holders);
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
  Publisher publisher;             // Any thread may use it.
  std::atomic<bool> kept = false;  // Whether the model survives faults. Any thread may read it.
  // Who takes part in each layout that is held, by its generation.
  std::map<uint64_t, ModelMembers> members;
  // The arena that the trainer was last given, which may have been freed, and its plan's digest.
  std::weak_ptr<Buffer> trainers_arena;
  uint64_t trainers_plan = 0;
  // Every fence that the trainer was ever given. It records them until it hears of a recovery, and
  // CUDA destroys an event for all processes when its exporter does.
  std::set<std::shared_ptr<Fences>> trainers_fences;
  bool policy_is_new = false;       // The last generation has ended for that, and not for a fault.
  std::optional<CommitId> kept_at;  // The commit with which this worker began to keep the model.
  int64_t saved_steps = 0;          // The last checkpoint's step when this generation began.
};

}  // namespace shardkeep
