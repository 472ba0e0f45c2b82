#include "common/checkpoint/files.h"

#include <fcntl.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 4 << 20;

absl::Status CannotWrite(const fs::path& path) {
  return Unavailable(SystemError("cannot write ", path.string()).message(),
                     ". Make room there, or choose another directory.");
}

}  // namespace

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
  FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return CannotWrite(path);
  SK_ASSIGN_OR_RETURN(Mapping block, Mapping::Private(kBlockBytes));
  FileWriter writer(path, std::move(file), std::move(block));
  writer.SetDirect(true);
  return writer;
}

void FileWriter::SetDirect(bool direct) {
  direct_ = fcntl(file_.get(), F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
}

absl::Status FileWriter::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span<std::byte> room = block_.bytes().subspan(bytes_ % kBlockBytes);
    const std::span<const std::byte> part = bytes.first(std::min(bytes.size(), room.size()));
    std::memcpy(room.data(), part.data(), part.size());
    checksum_.Add(part);
    bytes_ += std::ssize(part);
    bytes = bytes.subspan(part.size());
    if (part.size() == room.size()) SK_RETURN_IF_ERROR(WriteBlock(kBlockBytes));
  }
  return absl::OkStatus();
}

absl::Status FileWriter::WriteBlock(size_t size) {
  for (std::span<const std::byte> rest = block_.bytes().first(size); !rest.empty();) {
    const ssize_t written = write(file_.get(), rest.data(), rest.size());
    if (written < 0 && errno == EINVAL && direct_) {
      SetDirect(false);
    } else if (written < 0 && errno != EINTR) {
      return CannotWrite(path_);
    }
    rest = rest.subspan(std::max<ssize_t>(written, 0));
  }
  return absl::OkStatus();
}

absl::StatusOr<FileSummary> FileWriter::Finish() {
  SetDirect(false);  // The rest is not aligned.
  SK_RETURN_IF_ERROR(WriteBlock(bytes_ % kBlockBytes));
  if (fsync(file_.get()) != 0) return CannotWrite(path_);
  // It will hardly be read here again, and its pages count against a container's memory.
  posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED);
  return FileSummary{path_.filename(), bytes_, checksum_.Text()};
}

absl::StatusOr<int64_t> SizeOfFile(const fs::path& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  if (error == std::errc::no_such_file_or_directory) return Damaged(path.string(), " is missing");
  if (error) return Damaged(path.string(), " cannot be read: ", error.message());
  return size;
}

absl::Status ReadAt(const fs::path& path, int64_t offset, std::span<std::byte> target) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  while (!target.empty()) {
    const ssize_t got = file.valid() ? pread(file.get(), target.data(), target.size(), offset) : -1;
    if (got == 0) return Damaged(path.string(), " is truncated");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return Damaged(SystemError(path.string(), " cannot be read").message());
    target = target.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::Status VerifyFile(const fs::path& folder, const FileSummary& expected) {
  const fs::path path = folder / expected.name;
  SK_ASSIGN_OR_RETURN(const int64_t size, SizeOfFile(path));
  if (size != expected.bytes) {
    return Damaged(path.string(), size < expected.bytes ? " is truncated" : " is altered",
                   ": it has ", size, " bytes, and should have ", expected.bytes);
  }
  Checksum checksum;
  std::string block(kBlockBytes, '\0');
  for (int64_t at = 0; at < size; at += kBlockBytes) {
    const std::span<std::byte> part = BytesIn(block).first(std::min(kBlockBytes, size - at));
    SK_RETURN_IF_ERROR(ReadAt(path, at, part));
    checksum.Add(part);
  }
  if (checksum.Text() == expected.checksum) return absl::OkStatus();
  return Damaged(path.string(), " is altered: its checksum is not that in the manifest");
}

absl::Status SyncFolder(const fs::path& folder) {
  const FileDescriptor file(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have no such call, and no need of one.
  if (file.valid() && (fsync(file.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return CannotWrite(folder);
}

}  // namespace shardkeep
