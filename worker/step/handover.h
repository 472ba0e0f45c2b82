#pragma once

#include "worker/step/model_state.h"
#include "worker/step/sequencer.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Gives a trainer its model: the arena, and after a fault the state to go on from. Each `version`
// is the one that the shards now have.
class Handover {
 public:
  Handover(const WorkerOptions& options, absl::Duration lease, ModelState& model,
           GenerationScope& scope, const TrainerEndpoint& trainer)
      : options_(options),
        lease_(lease),
        model_(model),
        scope_(scope),
        plane_(*scope.data_plane()),
        trainer_(trainer) {}

  absl::Status AnswerOpen(bool inherited, ShardVersion version);
  // Restores the trainer's weights and tracked state. It needs no other member's trainer.
  absl::Status AnswerResume(const v1::Resume& resume, ShardVersion version, Sequencer& sequencer);

 private:
  void Describe(ShardVersion version, v1::Opened& opened);
  absl::Status SendWithArena(v1::WorkerMessage& message, v1::Opened& opened);
  absl::Status RefreshAlone(ShardVersion version);

  const WorkerOptions& options_;
  const absl::Duration lease_;
  ModelState& model_;
  GenerationScope& scope_;
  DataPlane& plane_;
  const TrainerEndpoint& trainer_;
};

}  // namespace shardkeep
