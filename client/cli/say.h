#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardkeep {

// Writes a line for the user on standard error.
void Say(absl::string_view line);
// From now on, as a structured log's.
void SayInJson(const std::string& job);

// Says what has failed, if anything, and returns the exit code.
int Conclude(const absl::Status& status);

}  // namespace shardkeep
