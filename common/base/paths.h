// What the paths that users give mean, and where the programs that we start are.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace shardkeep {

// Whether it begins like "s3://". One slash is enough, since path libraries merge the two.
bool IsUrl(absl::string_view path);

// Returns a path or a URL that means the same in any process, without a slash at its end.
absl::StatusOr<std::string> WholePath(const std::string& path);

// Returns the first program of that name in the folders of $PATH.
std::optional<std::string> FindOnPath(const std::string& name);
// Finds a program that is installed with this one: beside it, or else on $PATH.
absl::StatusOr<std::string> FindCompanion(const std::string& name);

}  // namespace shardkeep
