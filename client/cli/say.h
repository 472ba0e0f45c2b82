#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardkeep {

// Writes a line for the user on standard error.
void Say(absl::string_view line);
// Makes Say write JSON log records from now on.
void SayInJson(const std::string& job);

// Prints the error, if there is one, and returns the exit code.
int ReportOutcome(const absl::Status& status);

}  // namespace shardkeep
