#include "common/checkpoint/directory.h"

#include <algorithm>
#include <array>
#include <set>

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// If a manifest does not name its folder, a serial above this is taken for a date or a year in the
// name of a copy. An original that is mistaken so still loads in its turn, and is never deleted.
constexpr int64_t kHighestPlausibleSerial = 1999;

bool NamesItsFolder(const StoredCheckpoint& checkpoint) {
  return checkpoint.index.ok() && !checkpoint.index->folder.empty();
}

bool IsCopy(const StoredCheckpoint& checkpoint) {
  const std::string name = checkpoint.path.filename();
  if (!FolderName::ParseExact(name)) return true;
  if (NamesItsFolder(checkpoint)) return checkpoint.index->folder != name;
  return checkpoint.index.ok() && (checkpoint.index->steps != checkpoint.name.steps ||
                                   checkpoint.name.serial > kHighestPlausibleSerial);
}

// Returns nothing for what is unfinished, or is no checkpoint at all.
std::optional<StoredCheckpoint> Examine(const fs::path& path, const FolderName& name) {
  StoredCheckpoint checkpoint{.path = path, .name = name, .index = CheckpointIndex()};
  // The markers are read first, since a writer removes its own after it has written the manifest.
  const absl::StatusOr<FolderContents> contents = FolderContents::Read(path);
  if (contents.ok()) {
    checkpoint.index = CheckpointIndex::Read(path);
    const bool was_published = contents->unfinished.empty() && !contents->shards.empty();
    if (absl::IsDataLoss(checkpoint.index.status()) && !was_published) return std::nullopt;
    checkpoint.found_damaged = contents->found_damaged;
    if (contents->has_links) checkpoint.kind = StoredCheckpoint::Kind::kLinked;
  } else if (absl::IsUnavailable(contents.status())) {
    checkpoint.index = contents.status();
  } else {
    return std::nullopt;
  }
  if (IsCopy(checkpoint)) checkpoint.kind = StoredCheckpoint::Kind::kCopy;
  return checkpoint;
}

int64_t StepsOf(const StoredCheckpoint& checkpoint) {
  return checkpoint.index.ok() ? checkpoint.index->steps : checkpoint.name.steps;
}

// Originals are in the order of their serials, and copies come after them. What may be an original
// after all, because its manifest names no folder, goes among its like by its steps.
void PutNewestFirst(std::vector<StoredCheckpoint>& checkpoints) {
  const auto is_copy = [](const StoredCheckpoint& checkpoint) {
    return checkpoint.kind == StoredCheckpoint::Kind::kCopy;
  };
  std::ranges::sort(checkpoints, std::greater<>(), [&](const StoredCheckpoint& checkpoint) {
    return std::tuple(!is_copy(checkpoint), is_copy(checkpoint) ? StepsOf(checkpoint) : 0,
                      checkpoint.name.serial, checkpoint.path);
  });
  for (auto at = checkpoints.begin(); at != checkpoints.end(); ++at) {
    if (!is_copy(*at) || !at->index.ok() || NamesItsFolder(*at)) continue;
    const auto older = std::find_if(checkpoints.begin(), at, [&](const StoredCheckpoint& other) {
      return other.index.ok() && !NamesItsFolder(other) && StepsOf(other) < StepsOf(*at);
    });
    std::rotate(older, at, std::next(at));
  }
}

}  // namespace

absl::StatusOr<std::vector<StoredCheckpoint>> ListCheckpoints(const fs::path& directory) {
  std::vector<StoredCheckpoint> checkpoints;
  const absl::StatusOr<std::vector<FolderEntry>> entries = ListFolder(directory);
  if (absl::IsNotFound(entries.status())) return checkpoints;
  SK_RETURN_IF_ERROR(entries.status());
  std::set<fs::path> targets_of_links;
  for (const auto& [name, type] : *entries) {
    if (type == fs::file_type::symlink) targets_of_links.insert(RealPath(directory / name));
    const std::optional<FolderName> parsed = FolderName::Parse(name);
    if (!parsed || type == fs::file_type::regular) continue;
    if (auto found = Examine(directory / name, *parsed)) checkpoints.push_back(*std::move(found));
  }
  for (StoredCheckpoint& checkpoint : checkpoints) {
    if (checkpoint.kind == StoredCheckpoint::Kind::kOriginal &&
        targets_of_links.contains(RealPath(checkpoint.path))) {
      checkpoint.kind = StoredCheckpoint::Kind::kLinked;
    }
  }
  PutNewestFirst(checkpoints);
  return checkpoints;
}

absl::StatusOr<int64_t> LastSerial(const fs::path& directory) {
  SK_ASSIGN_OR_RETURN(const std::vector<FolderEntry> entries, ListFolder(directory));
  std::vector<FolderName> names;
  for (const FolderEntry& entry : entries) {
    if (const auto name = FolderName::ParseExact(entry.name)) names.push_back(*name);
  }
  std::ranges::sort(names, std::greater<>(), &FolderName::serial);
  for (const FolderName& name : names) {
    const fs::path path = directory / name.Text();
    const std::optional<StoredCheckpoint> found = Examine(path, name);
    const bool ours =
        found ? found->kind != StoredCheckpoint::Kind::kCopy
              : !FolderContents::Read(path).value_or(FolderContents()).unfinished.empty();
    if (ours) return name.serial;
  }
  return 0;
}

absl::Status CheckLooksWhole(const StoredCheckpoint& checkpoint) {
  SK_RETURN_IF_ERROR(checkpoint.index.status());
  for (const FileSummary& shard : checkpoint.index->shards) {
    const fs::path path = checkpoint.path / shard.name;
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
    if (size != shard.bytes) return Damaged(path.string(), " has the wrong size");
    std::array<std::byte, 1> first{};
    SK_RETURN_IF_ERROR(ReadAt(path, 0, first));
  }
  if (!checkpoint.found_damaged) return absl::OkStatus();
  return Damaged(checkpoint.path.string(), " has failed a checksum");
}

}  // namespace shardkeep
