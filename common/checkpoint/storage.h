// The operations on files that checkpoints need. None renames or locks, since an object store can
// do neither. Errors name the file.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace shardkeep {

struct FolderEntry {
  std::string name;
  std::filesystem::file_type type;  // A symbolic link is not followed.
};

// A file system or an object store. NOT_FOUND always means that there is no such file. What cannot
// be reached may well be intact, so it is tried again for a while, and is then UNAVAILABLE.
// Thread-safe.
class Storage {
 public:
  using Path = std::filesystem::path;

  struct Attributes {
    int64_t bytes;
    absl::Time modified;  // By the storage's clock.
  };

  // A file that is being written.
  class Sink {
   public:
    virtual ~Sink() = default;
    virtual absl::Status Append(std::span<const std::byte> bytes) = 0;
    // The content is durable when this returns. An object does not exist until then.
    virtual absl::Status Finish() = 0;
  };

  // Returns the one that holds `path`, which may be a URL.
  static Storage& Of(const Path& path);

  virtual ~Storage() = default;

  virtual absl::StatusOr<Attributes> Describe(const Path& file) = 0;
  // Reads from the file as Describe last saw it. Fails with DATA_LOSS if it is too short.
  virtual absl::Status Read(const Path& file, int64_t offset, std::span<std::byte> target) = 0;
  // Fails with INVALID_ARGUMENT if it is no folder.
  virtual absl::StatusOr<std::vector<FolderEntry>> List(const Path& folder) = 0;

  // The file must not exist.
  virtual absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& file) = 0;
  // Makes a file whose name is what matters, so this succeeds on a disk without room for `note`.
  virtual absl::Status MakeMarker(const Path& file, absl::string_view note) = 0;
  // Sets the time at which a marker was modified.
  virtual absl::Status Touch(const Path& file) = 0;
  virtual absl::Status Remove(const Path& file) = 0;

  // Fails with ALREADY_EXISTS if anything has that name.
  virtual absl::Status MakeFolder(const Path& folder) = 0;
  // Makes the folder and its parents, as far as they are missing.
  virtual absl::Status EnsureFolder(const Path& folder) = 0;
  // Makes the folder's entries durable.
  virtual absl::Status SyncFolder(const Path& folder) = 0;
  // Returns whether the folder is gone.
  virtual bool RemoveIfEmpty(const Path& folder) = 0;
};

Storage& LocalStorage();
Storage& ObjectStorage();

}  // namespace shardkeep
