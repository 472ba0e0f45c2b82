#pragma once

#include "worker/step/model_state.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// Answers a trainer's request to make the model's state survive faults. All members call this
// together. If they all agree, the generation ends, since the twins are made in a new one.
absl::StatusOr<std::optional<PlannedEnd>> AnswerKeep(const v1::Keep& keep,
                                                     const WorkerOptions& options,
                                                     const Telemetry& telemetry, ModelState& model,
                                                     DataPlane& plane,
                                                     const TrainerEndpoint& trainer);

}  // namespace shardkeep
