// The folder of one checkpoint: its name, the files that are ours in it, and their removal.
//
// While a folder is being written or removed it holds an "unfinished" marker. With that marker and
// no valid manifest it is not a checkpoint, and not a damaged one either.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/limits.h"

namespace shardkeep {

// The numbers in a name of the form step-STEPS-SERIAL.
struct FolderName {
  static std::optional<FolderName> Parse(absl::string_view text);
  // Returns nothing for a name that Parse accepts but that we would have spelled otherwise.
  static std::optional<FolderName> ParseExact(absl::string_view text);
  std::string Text() const;

  int64_t steps = 0;
  int64_t serial = 0;
};

std::string NameOfShard(int member);

// Whether `path` is one checkpoint, and not a directory of them.
bool IsCheckpoint(const std::filesystem::path& path);

struct FolderContents {
  struct Marker {
    std::string name;
    uint64_t run;  // The Lineage.run that has made it.
  };

  static absl::StatusOr<FolderContents> Read(const std::filesystem::path& folder);

  std::vector<Marker> unfinished;
  std::vector<int> shards;  // The members whose shards are there.
  bool has_manifest = false;
  bool has_links = false;  // A shard or the manifest is a symbolic link, which we never make.
  bool found_damaged = false;
};

// Adds an "unfinished" marker with a name of its own, and returns its path.
absl::StatusOr<std::filesystem::path> MarkUnfinished(const std::filesystem::path& folder,
                                                     uint64_t run);

// Records the outcome of verifying a checkpoint's checksums, if the folder is writable.
enum class Integrity { kIntact, kDamaged };
void RecordIntegrity(const std::filesystem::path& folder, Integrity integrity);

// Removes the manifest, the shards of the first `members` and the markers, in that order, and then
// the folder unless it holds anything else. It stops at a file that cannot be removed.
void RemoveOurFiles(const std::filesystem::path& folder, int members = kMaxMembers);

}  // namespace shardkeep
