// Answers trainers' questions about the averaged gradients.
#pragma once

#include "worker/step/router.h"

namespace shardkeep {

absl::Status CheckQuery(const Plan& plan, const v1::Query& query);

// Answers the queries of all members of the part, who call this together once nothing is being
// reduced. `own` may be null. Returns the answer for this member's trainer.
absl::StatusOr<v1::WorkerMessage> AnswerQueries(DataPlane& plane, Router& router,
                                                const v1::Query* own);

}  // namespace shardkeep
