// Gives a trainer its model: the arena, and after a fault the state to go on from.
#pragma once

#include "worker/sequencer.h"
#include "worker/step_context.h"

namespace shardkeep {

// Answers Open. `version` is the gate's.
absl::Status AnswerOpen(const StepContext& context, bool inherited, uint64_t version);

// Answers Resume. It needs no other trainer.
absl::Status AnswerResume(const StepContext& context, const v1::Resume& resume, uint64_t version,
                          Sequencer& sequencer);

// Answers Keep, on all members together. Unless they refuse, it fails, to end the generation.
absl::Status AnswerKeep(const StepContext& context, const v1::Keep& keep);

}  // namespace shardkeep
