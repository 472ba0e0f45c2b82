#include "common/base/paths.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace shardkeep {
namespace {

bool IsExecutableFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

absl::StatusOr<std::string> WholeUrl(const std::string& url) {
  const std::vector<std::string> parts = absl::StrSplit(url, '/', absl::SkipEmpty());
  const auto is_dots = [](const std::string& part) { return part == "." || part == ".."; };
  if (parts.size() < 2 || std::ranges::any_of(parts, is_dots)) {
    return Invalid("\"", url, "\" names no place in a bucket. Write it like s3://BUCKET/FOLDER, ",
                   "without \".\" or \"..\".");
  }
  return absl::StrCat(absl::AsciiStrToLower(parts.front()), "//",
                      absl::StrJoin(parts.begin() + 1, parts.end(), "/"));
}

}  // namespace

bool IsUrl(absl::string_view path) {
  const size_t end = path.find(":/");
  const auto in_scheme = [](char c) { return absl::ascii_isalnum(c) || c == '+' || c == '-'; };
  return end != path.npos && end > 0 && std::ranges::all_of(path.substr(0, end), in_scheme);
}

absl::StatusOr<std::string> WholePath(const std::string& path) {
  if (IsUrl(path)) return WholeUrl(path);
  std::error_code error;
  std::filesystem::path whole;
  // What ".." means depends on the links before it.
  for (const std::filesystem::path& part : std::filesystem::absolute(path, error)) {
    whole /= part;
    if (part == "..") whole = std::filesystem::weakly_canonical(whole, error);
  }
  whole = whole.lexically_normal();
  if (error || path.empty()) return Invalid("\"", path, "\" is not a path. Name a directory.");
  return (whole.has_filename() ? whole : whole.parent_path()).string();
}

std::optional<std::string> FindOnPath(const std::string& name) {
  const char* variable = std::getenv("PATH");
  const std::vector<std::string> folders = absl::StrSplit(variable == nullptr ? "" : variable, ':');
  for (const std::string& folder : folders) {
    if (auto path = std::filesystem::path(folder) / name; IsExecutableFile(path)) return path;
  }
  return std::nullopt;
}

absl::StatusOr<std::string> FindCompanion(const std::string& name) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path beside = fs::read_symlink("/proc/self/exe", ignored).parent_path() / name;
  if (IsExecutableFile(beside)) return beside.string();
  // In a wheel that bundles its libraries, a script in the environment's bin/ starts this program.
  const fs::path invoked = program_invocation_name;
  if (const fs::path path = fs::absolute(invoked, ignored).parent_path() / name;
      invoked.has_parent_path() && IsExecutableFile(path)) {
    return path.string();
  }
  if (auto path = FindOnPath(name)) return *std::move(path);
  return Unavailable("cannot find ", name, " at ", beside.string(), " or on PATH. Install it.");
}

}  // namespace shardkeep
