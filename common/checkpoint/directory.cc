#include "common/checkpoint/directory.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/checkpoint/index.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartial = ".partial";

struct Folder {
  fs::path path;
  int64_t serial;
  bool partial;
};

std::optional<Folder> Recognise(const fs::path& path) {
  const std::string name = path.filename();
  absl::string_view rest = name;
  Folder folder{path, 0, absl::ConsumeSuffix(&rest, kPartial)};
  const std::vector<absl::string_view> parts = absl::StrSplit(rest, '-');
  uint64_t steps = 0;
  uint32_t serial = 0;
  if (parts.size() != 3 || parts[0] != "step" || !absl::SimpleAtoi(parts[1], &steps) ||
      !absl::SimpleAtoi(parts[2], &serial)) {
    return std::nullopt;
  }
  folder.serial = serial;
  return folder;
}

// Returns the newest first.
absl::StatusOr<std::vector<Folder>> FoldersIn(const fs::path& directory) {
  std::vector<Folder> folders;
  std::error_code error;
  for (fs::directory_iterator at(directory, error), end; !error && at != end; at.increment(error)) {
    if (auto folder = Recognise(at->path())) folders.push_back(*std::move(folder));
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return Invalid("cannot read ", directory.string(), ": ", error.message(),
                   ". Give a directory of checkpoints.");
  }
  std::ranges::sort(folders, std::greater<>(),
                    [](const Folder& folder) { return std::tie(folder.serial, folder.path); });
  return folders;
}

bool IsCheckpoint(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path / "shard-00000.safetensors", ignored) ||
         (Recognise(path) && fs::exists(path / CheckpointIndex::kFileName, ignored));
}

// Checks only the sizes, since reading the shards would cost as much as writing them.
bool LooksWhole(const fs::path& folder) {
  const auto index = CheckpointIndex::Read(folder);
  return index.ok() && std::ranges::all_of(index->shards, [&](const FileSummary& shard) {
           return SizeOfFile(folder / shard.name).value_or(-1) == shard.bytes;
         });
}

}  // namespace

absl::StatusOr<std::vector<fs::path>> ListCheckpoints(const fs::path& path) {
  if (IsCheckpoint(path)) return std::vector{path};
  SK_ASSIGN_OR_RETURN(const std::vector<Folder> folders, FoldersIn(path));
  std::vector<fs::path> whole;
  for (const Folder& folder : folders) {
    if (!folder.partial) whole.push_back(folder.path);
  }
  return whole;
}

absl::StatusOr<fs::path> BeginCheckpoint(const fs::path& directory, int64_t steps) {
  if (IsCheckpoint(directory)) {
    return Invalid(directory.string(), " is a checkpoint. Save into the directory that holds it.");
  }
  SK_ASSIGN_OR_RETURN(const std::vector<Folder> folders, FoldersIn(directory));
  const int64_t serial = folders.empty() ? 1 : folders.front().serial + 1;
  fs::path path =
      directory / absl::StrCat("step-", absl::Dec(steps, absl::kZeroPad8), "-", serial, kPartial);
  std::error_code error;
  if (fs::create_directories(path, error)) return path;
  return Unavailable("cannot make ", path.string(), ": ", error ? error.message() : "it exists",
                     ". Choose a directory that only this job writes to.");
}

fs::path FinalName(const fs::path& partial) { return fs::path(partial).replace_extension(); }

absl::Status PublishCheckpoint(const fs::path& partial, int keep_last) {
  const fs::path directory = partial.parent_path();
  SK_RETURN_IF_ERROR(SyncFolder(partial));
  if (rename(partial.c_str(), FinalName(partial).c_str()) != 0) {
    return SystemError("cannot rename ", partial.string());
  }
  SK_RETURN_IF_ERROR(SyncFolder(directory));

  const int64_t serial = Recognise(partial)->serial;
  int newer = 0;
  std::error_code ignored;
  for (Folder& folder : FoldersIn(directory).value_or(std::vector<Folder>())) {
    if (!folder.partial && keep_last > 0 && newer < keep_last) {
      newer += folder.serial == serial || LooksWhole(folder.path) ? 1 : 0;
    } else if (!folder.partial && keep_last > 0) {
      // Rename it first, so that a kill during the removal leaves nothing that looks complete.
      const fs::path whole = std::exchange(folder.path, folder.path.string() + kPartial);
      folder.partial = rename(whole.c_str(), folder.path.c_str()) == 0;
    }
    if (folder.partial && folder.serial < serial) fs::remove_all(folder.path, ignored);
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
