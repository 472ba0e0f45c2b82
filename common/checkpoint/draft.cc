#include "common/checkpoint/draft.h"

#include "absl/functional/function_ref.h"
#include "common/base/clock.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/retention.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

// How long a network file system may take to show what another host has done.
constexpr absl::Duration kVisibilityDelay = absl::Seconds(6);

// Polls until `shown` returns something other than DATA_LOSS or NOT_FOUND.
absl::Status AwaitShown(const fs::path& path, const std::stop_token& stop,
                        absl::FunctionRef<absl::Status()> shown) {
  for (const Deadline deadline(kVisibilityDelay); !deadline.passed();) {
    absl::Status status = shown();
    if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
    if (stop.stop_requested()) return Aborted("a fault has interrupted the checkpoint.");
    absl::SleepFor(absl::Milliseconds(100));
    // Listing the parent makes a client forget that it did not find the name.
    ListFolder(path.parent_path()).IgnoreError();
  }
  return Unavailable("one rank cannot see ", path.string(),
                     ", which another has written. Save into a directory that all hosts share.");
}

}  // namespace

absl::StatusOr<std::unique_ptr<DraftCheckpoint>> DraftCheckpoint::Begin(const DirectoryLock& lock,
                                                                        int64_t steps) {
  SK_ASSIGN_OR_RETURN(const int64_t last_serial, LastSerial(lock.directory()));
  RemoveLeftovers(lock);
  // A user's file, or another job's draft, may have the name.
  for (FolderName name{steps, last_serial + 1};; ++name.serial) {
    const fs::path folder = lock.directory() / name.Text();
    const absl::Status made = Storage::Of(folder).MakeFolder(folder);
    if (absl::IsAlreadyExists(made)) continue;
    SK_RETURN_IF_ERROR(made);
    const absl::StatusOr<fs::path> marker = MarkUnfinished(folder, lock.run());
    if (marker.ok()) return std::make_unique<DraftCheckpoint>(*marker);
    Storage::Of(folder).RemoveIfEmpty(folder);
    return marker.status();
  }
}

absl::Status DraftCheckpoint::AwaitVisible(const fs::path& folder, const std::stop_token& stop) {
  return AwaitShown(folder, stop, [&] {
    SK_ASSIGN_OR_RETURN(const FolderContents contents, FolderContents::Read(folder));
    return contents.unfinished.empty() ? absl::NotFoundError("") : absl::OkStatus();
  });
}

DraftCheckpoint::~DraftCheckpoint() {
  // Without our marker, the folder has been cleared away, and the name may be another draft's.
  if (!published_ && ModificationTime(marker_).ok()) RemoveOurFiles(folder());
}

absl::Status DraftCheckpoint::AwaitShard(const FileSummary& shard) const {
  const fs::path path = folder() / shard.name;
  return AwaitShown(path, {}, [&] {
    SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
    return size == shard.bytes ? absl::OkStatus() : absl::NotFoundError("");
  });
}

absl::Status DraftCheckpoint::Publish(CheckpointIndex& index) {
  absl::Status cleared_away =
      Unavailable(folder().string(), " was removed while it was being written. Save again.");
  const absl::Status marker = ModificationTime(marker_).status();
  if (!marker.ok()) return absl::IsNotFound(marker) ? cleared_away : marker;
  Storage& storage = Storage::Of(marker_);
  for (const FileSummary& shard : index.shards) SK_RETURN_IF_ERROR(AwaitShard(shard));
  index.folder = folder().filename();
  SK_RETURN_IF_ERROR(storage.SyncFolder(folder()));
  SK_RETURN_IF_ERROR(index.Write(folder()));
  SK_RETURN_IF_ERROR(storage.SyncFolder(folder()));
  SK_RETURN_IF_ERROR(storage.SyncFolder(folder().parent_path()));
  // RemoveLeftovers takes the marker before it looks for a manifest. So if the marker is still
  // here, nobody can have taken this folder for a leftover.
  if (absl::IsNotFound(RemoveFile(marker_))) return cleared_away;
  published_ = true;
  return absl::OkStatus();
}

}  // namespace shardkeep
