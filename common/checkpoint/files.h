// Writes and reads a checkpoint's files, on any Storage. Checksums detect damage to them.
#pragma once

#include "common/checkpoint/storage.h"
#include "common/status.h"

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

class FileWriter {
 public:
  // The file must not exist.
  static absl::StatusOr<FileWriter> Create(const std::filesystem::path& path);

  absl::Status Append(std::span<const std::byte> bytes);
  // The file's content is durable when this returns.
  absl::StatusOr<FileSummary> Finish();

 private:
  FileWriter(std::string name, std::unique_ptr<Storage::Sink> sink)
      : name_(std::move(name)), sink_(std::move(sink)) {}

  std::string name_;
  std::unique_ptr<Storage::Sink> sink_;
  int64_t bytes_ = 0;
  Checksum checksum_;
};

// These are for files that must be there, and so fail with DATA_LOSS if one is missing or wrong.
absl::StatusOr<int64_t> SizeOfFile(const std::filesystem::path& path);
absl::Status ReadAt(const std::filesystem::path& path, int64_t offset, std::span<std::byte> target);
absl::Status VerifyFile(const std::filesystem::path& folder, const FileSummary& expected);

// Returns the path without symbolic links, or as it is if it is a URL or does not exist.
std::filesystem::path RealPath(const std::filesystem::path& path);

// These call the Storage that holds the path.
absl::StatusOr<std::vector<FolderEntry>> ListFolder(const std::filesystem::path& folder);
absl::StatusOr<absl::Time> ModificationTime(const std::filesystem::path& path);
absl::Status MakeMarker(const std::filesystem::path& path, absl::string_view note = "");
absl::Status RemoveFile(const std::filesystem::path& path);

inline std::span<const std::byte> BytesIn(const std::string& text) {
  return std::as_bytes(std::span(text));
}
inline std::span<std::byte> BytesIn(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

}  // namespace shardkeep
