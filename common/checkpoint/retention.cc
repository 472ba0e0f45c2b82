#include "common/checkpoint/retention.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "common/checkpoint/directory.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// The first release wrote into a folder with this suffix, and renamed it.
constexpr const char* kPartialSuffix = ".partial";

struct Unfinished {
  fs::path folder;
  std::vector<FolderContents::Marker> markers;
};

void ClearAway(const Unfinished& unfinished, uint64_t own_run) {
  // A writer that was only suspended learns from the loss of its marker that it has failed.
  const absl::StatusOr<fs::path> own_marker = MarkUnfinished(unfinished.folder, own_run);
  bool taken = true;
  for (const FolderContents::Marker& marker : unfinished.markers) {
    taken = taken && RemoveFile(unfinished.folder / marker.name).ok();
  }
  const absl::Status manifest = CheckpointIndex::Read(unfinished.folder).status();
  if (taken && absl::IsDataLoss(manifest)) {
    RemoveOurFiles(unfinished.folder);
  } else if (own_marker.ok() && !absl::IsUnavailable(manifest)) {
    RemoveFile(*own_marker).IgnoreError();
  }
}

bool IsPredecessor(const StoredCheckpoint& checkpoint, const CheckpointIndex& newest) {
  if (!checkpoint.index.ok() || checkpoint.kind == StoredCheckpoint::Kind::kCopy) return false;
  const CheckpointIndex& index = *checkpoint.index;
  if (index.model != newest.model || !index.IsInLineage(newest.lineage)) return false;
  // An ancestor may have been read and then not used. Those that record no run look all alike.
  return index.lineage.run() == newest.lineage.run() ||
         (index.steps <= newest.steps && index.Match(newest.tensors).ok());
}

}  // namespace

void RemoveLeftovers(const DirectoryLock& lock) {
  std::vector<Unfinished> found;
  for (const auto& [name, type] :
       ListFolder(lock.directory()).value_or(std::vector<FolderEntry>())) {
    absl::string_view stem = name;
    const bool partial = absl::ConsumeSuffix(&stem, kPartialSuffix);
    if (type != fs::file_type::directory || !FolderName::ParseExact(stem)) continue;
    const fs::path folder = lock.directory() / name;
    if (partial) {
      RemoveOurFiles(folder);
    } else if (auto contents = FolderContents::Read(folder);
               contents.ok() && !contents->unfinished.empty()) {
      found.push_back({folder, std::move(contents->unfinished)});
    }
  }
  // A writer takes the lock before it makes its folder, so the holders must be listed second.
  const absl::StatusOr<std::set<uint64_t>> live = lock.LiveRuns();
  if (!live.ok()) return;
  const auto abandoned = [&](const FolderContents::Marker& marker) {
    return marker.run == lock.run() || !live->contains(marker.run);
  };
  for (const Unfinished& unfinished : found) {
    if (std::ranges::all_of(unfinished.markers, abandoned)) ClearAway(unfinished, lock.run());
  }
}

void Prune(const fs::path& directory, const CheckpointIndex& newest, int keep_last) {
  if (keep_last <= 0) return;
  const absl::StatusOr<std::vector<StoredCheckpoint>> stored = ListCheckpoints(directory);
  if (!stored.ok()) return;
  int newer = 0;
  int newer_finite = 0;
  for (const StoredCheckpoint& checkpoint : *stored) {
    if (!IsPredecessor(checkpoint, newest)) continue;
    const absl::Status health = CheckLooksWhole(checkpoint);
    if (!health.ok() && !absl::IsDataLoss(health)) continue;
    const CheckpointIndex& index = *checkpoint.index;
    const bool redundant = (index.finite.value_or(true) ? newer_finite : newer) >= keep_last;
    if (redundant && checkpoint.kind == StoredCheckpoint::Kind::kOriginal &&
        index.folder != newest.folder) {
      // The marker makes a leftover of the folder, should this process be killed meanwhile.
      MarkUnfinished(checkpoint.path, newest.lineage.run()).IgnoreError();
      RemoveOurFiles(checkpoint.path, static_cast<int>(index.shards.size()));
    } else if (health.ok()) {
      ++newer;
      // One that does not say is taken for finite only if a successor is.
      if (index.finite.value_or(newer_finite > 0)) ++newer_finite;
    }
  }
}

}  // namespace shardkeep
