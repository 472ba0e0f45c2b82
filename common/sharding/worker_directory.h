// How a job's workers find each other.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

v1::Directory DirectoryOf(const v1::Job& job);

// Each takes the directory out of a response, and checks that it lists all who take part. A
// coordinator of an earlier release sends `workers` in its place.
absl::StatusOr<v1::Directory> TakeDirectory(v1::OfferModelResponse& response,
                                            std::span<const int> group);
absl::StatusOr<v1::Directory> TakeDirectory(v1::RecoverResponse& response);

bool Allows(const v1::Directory& directory, int rank, v1::Transport transport);

}  // namespace shardkeep
