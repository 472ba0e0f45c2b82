#pragma once

#include <filesystem>
#include <utility>

#include "absl/status/statusor.h"

namespace shardkeep {

// A new private directory, whose path is short enough for Unix sockets. It is removed at the end,
// with all that it holds.
class TemporaryDirectory {
 public:
  static absl::StatusOr<TemporaryDirectory> Make();
  TemporaryDirectory(TemporaryDirectory&& other) noexcept : path_(std::exchange(other.path_, {})) {}
  ~TemporaryDirectory() { Remove(); }

  const std::filesystem::path& path() const { return path_; }
  void Remove() const;

 private:
  explicit TemporaryDirectory(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;
};

}  // namespace shardkeep
