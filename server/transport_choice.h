#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

// The fastest transport that the workers of all these members allow.
absl::StatusOr<v1::Transport> ChooseTransport(const v1::Job& job, const std::vector<int>& ranks);

}  // namespace shardkeep
