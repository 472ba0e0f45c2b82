#include "common/checkpoint/files.h"

#include <xxhash.h>

#include <algorithm>

#include "common/base/paths.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kVerifiedAtOnce = 4 << 20;

absl::Status MissingIsDamage(const absl::Status& status) {
  return absl::IsNotFound(status) ? Damaged(status.message()) : status;
}

}  // namespace

Storage& Storage::Of(const Path& path) {
  return IsUrl(path.native()) ? ObjectStorage() : LocalStorage();
}

Checksum::Checksum() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_64bits_reset(state_.get());
}

void Checksum::Add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Checksum::Text() const {
  return absl::StrCat(absl::Hex(XXH3_64bits_digest(state_.get()), absl::kZeroPad16));
}

absl::StatusOr<FileWriter> FileWriter::Create(const fs::path& path) {
  SK_ASSIGN_OR_RETURN(std::unique_ptr<Storage::Sink> sink, Storage::Of(path).Create(path));
  return FileWriter(path.filename(), std::move(sink));
}

absl::Status FileWriter::Append(std::span<const std::byte> bytes) {
  checksum_.Add(bytes);
  bytes_ += std::ssize(bytes);
  return sink_->Append(bytes);
}

absl::StatusOr<FileSummary> FileWriter::Finish() {
  SK_RETURN_IF_ERROR(sink_->Finish());
  return FileSummary{name_, bytes_, checksum_.Text()};
}

absl::StatusOr<int64_t> SizeOfFile(const fs::path& path) {
  const absl::StatusOr<Storage::Attributes> attributes = Storage::Of(path).Describe(path);
  SK_RETURN_IF_ERROR(MissingIsDamage(attributes.status()));
  return attributes->bytes;
}

absl::Status ReadAt(const fs::path& path, int64_t offset, std::span<std::byte> target) {
  if (target.empty()) return absl::OkStatus();
  return MissingIsDamage(Storage::Of(path).Read(path, offset, target));
}

absl::Status VerifyFile(const fs::path& folder, const FileSummary& expected) {
  const fs::path path = folder / expected.name;
  SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  if (size != expected.bytes) {
    return Damaged(path.string(), size < expected.bytes ? " is truncated" : " is altered",
                   ": it has ", size, " bytes, and should have ", expected.bytes);
  }
  Checksum checksum;
  std::string block(kVerifiedAtOnce, '\0');
  for (int64_t at = 0; at < size; at += kVerifiedAtOnce) {
    const std::span<std::byte> part = BytesIn(block).first(std::min(kVerifiedAtOnce, size - at));
    SK_RETURN_IF_ERROR(ReadAt(path, at, part));
    checksum.Add(part);
  }
  if (checksum.Text() == expected.checksum) return absl::OkStatus();
  return Damaged(path.string(), " is altered: its checksum is not that in the manifest");
}

fs::path RealPath(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  return error ? path : real;
}

absl::StatusOr<std::vector<FolderEntry>> ListFolder(const fs::path& folder) {
  return Storage::Of(folder).List(folder);
}

absl::StatusOr<absl::Time> ModificationTime(const fs::path& path) {
  SK_ASSIGN_OR_RETURN(const Storage::Attributes attributes, Storage::Of(path).Describe(path));
  return attributes.modified;
}

absl::Status MakeMarker(const fs::path& path, absl::string_view note) {
  return Storage::Of(path).MakeMarker(path, note);
}

absl::Status RemoveFile(const fs::path& path) { return Storage::Of(path).Remove(path); }

}  // namespace shardkeep
