// The directory tells a job's workers where their peers are, and how to reach them.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

v1::Directory DirectoryOf(const v1::Job& job);

// These move the directory out of a response, and check that it lists every member that takes part.
absl::StatusOr<v1::Directory> TakeDirectory(v1::OfferModelResponse& response,
                                            std::span<const int> group);
absl::StatusOr<v1::Directory> TakeDirectory(v1::RecoverResponse& response);

// Whether the worker of that rank may use the transport.
bool Allows(const v1::Directory& directory, int rank, v1::Transport transport);

}  // namespace shardkeep
