// The operations on files that checkpoints need. Files are written durably, and checksums detect
// damage to them. Nothing is renamed or locked, since mounts of object stores can do neither.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file_descriptor.h"
#include "common/base/mapping.h"

struct XXH3_state_s;

namespace shardkeep {

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

// A running 64-bit XXH3 hash.
class Checksum {
 public:
  Checksum();
  void Add(std::span<const std::byte> bytes);
  // As 16 hexadecimal digits.
  std::string Text() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

struct FileSummary {
  std::string name;  // Within its folder.
  int64_t bytes = 0;
  std::string checksum;
};

// Writes past the page cache where the file system allows it. Filling that cache costs many times
// the processor time, which the training would lose.
class FileWriter {
 public:
  // The file must not exist.
  static absl::StatusOr<FileWriter> Create(const std::filesystem::path& path);

  absl::Status Append(std::span<const std::byte> bytes);
  // The file's content is durable when this returns.
  absl::StatusOr<FileSummary> Finish();

 private:
  FileWriter(std::filesystem::path path, FileDescriptor file, Mapping block)
      : path_(std::move(path)), file_(std::move(file)), block_(std::move(block)) {}

  absl::Status WriteBlock(size_t size);
  void SetDirect(bool direct);

  std::filesystem::path path_;
  FileDescriptor file_;
  Mapping block_;  // Holds what follows the last whole block.
  bool direct_ = false;
  int64_t bytes_ = 0;
  Checksum checksum_;
};

// These fail with DATA_LOSS if the file is missing or wrong. A file that cannot be read may well be
// intact, so they try again for two seconds, and then fail with UNAVAILABLE. Errors name the file.
absl::StatusOr<int64_t> SizeOfFile(const std::filesystem::path& path);
absl::Status ReadAt(const std::filesystem::path& path, int64_t offset, std::span<std::byte> target);
absl::Status VerifyFile(const std::filesystem::path& folder, const FileSummary& expected);

struct FolderEntry {
  std::string name;
  std::filesystem::file_type type;  // A symbolic link is not followed.
};

// Tries again as those above do. Fails with NOT_FOUND if there is nothing at that path, and with
// INVALID_ARGUMENT if it is no folder.
absl::StatusOr<std::vector<FolderEntry>> ListFolder(const std::filesystem::path& folder);
bool Exists(const std::filesystem::path& path);
// Returns the path without symbolic links, or as it is if it does not exist.
std::filesystem::path RealPath(const std::filesystem::path& path);

// Fails with ALREADY_EXISTS if anything has that name.
absl::Status MakeFolder(const std::filesystem::path& folder);
// Makes the folder and its parents, as far as they are missing.
absl::Status EnsureFolder(const std::filesystem::path& folder);
// Makes a file whose name is what matters, so this succeeds on a disk that has no room for `note`.
absl::Status MakeMarker(const std::filesystem::path& path, absl::string_view note = "");

// These fail with NOT_FOUND if the file is missing. Times are by the file system's clock.
absl::StatusOr<absl::Time> ModificationTime(const std::filesystem::path& path);
absl::Status Touch(const std::filesystem::path& path);
absl::Status RemoveFile(const std::filesystem::path& path);
// Returns whether the folder is gone.
bool RemoveIfEmpty(const std::filesystem::path& folder);

// Makes the folder's entries durable.
absl::Status SyncFolder(const std::filesystem::path& folder);

inline std::span<const std::byte> BytesIn(const std::string& text) {
  return std::as_bytes(std::span(text));
}
inline std::span<std::byte> BytesIn(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

}  // namespace shardkeep
