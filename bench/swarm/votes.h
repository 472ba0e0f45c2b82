#pragma once

#include "absl/status/statusor.h"

namespace shardkeep {

// The median seconds of a step's vote among that many real VoteTrees, with a witness, over gRPC on
// loopback.
absl::StatusOr<double> TimeVote(int members, int votes);

}  // namespace shardkeep
