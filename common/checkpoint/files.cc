#include "common/checkpoint/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlockBytes = 4 << 20;
constexpr std::array kPausesBeforeRetries = {absl::Milliseconds(100), absl::Milliseconds(400),
                                             absl::Milliseconds(1500)};

absl::Status CannotWrite(const fs::path& path) {
  const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
  return Unavailable(SystemError("cannot write ", path.string()).message(),
                     full ? ". Make room there, or choose another directory."
                          : ". Make it writable on every host, or choose another directory.");
}

absl::Status CannotChange(const fs::path& path) {
  return errno == ENOENT ? absl::NotFoundError(path.string() + " is missing") : CannotWrite(path);
}

absl::Status CannotRead(const fs::path& path, int error) {
  if (error == ENOENT || error == ENOTDIR || error == EISDIR || error == ENAMETOOLONG) {
    return Damaged(path.string(), " is missing");
  }
  return Unavailable(path.string(), " cannot be read: ", std::generic_category().message(error),
                     ". Make it readable on every host, and try again.");
}

absl::Status Retrying(absl::FunctionRef<absl::Status()> attempt) {
  absl::Status status = attempt();
  for (const absl::Duration pause : kPausesBeforeRetries) {
    if (!absl::IsUnavailable(status)) break;
    absl::SleepFor(pause);
    status = attempt();
  }
  return status;
}

// Opening the file shows that it is readable, and makes NFS ask its server for the attributes.
absl::StatusOr<struct stat> AttributesOf(const fs::path& path) {
  struct stat attributes {};
  SK_RETURN_IF_ERROR(Retrying([&] {
    const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (!file.valid() || fstat(file.get(), &attributes) != 0) return CannotRead(path, errno);
    return S_ISREG(attributes.st_mode) ? absl::OkStatus() : CannotRead(path, EISDIR);
  }));
  return attributes;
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
  SK_ASSIGN_OR_RETURN(const struct stat attributes, AttributesOf(path));
  return attributes.st_size;
}

absl::Status ReadAt(const fs::path& path, int64_t offset, std::span<std::byte> target) {
  // Each try opens the file anew, which is the cure for a stale NFS handle.
  return Retrying([&] {
    const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    while (!target.empty()) {
      const ssize_t got =
          file.valid() ? pread(file.get(), target.data(), target.size(), offset) : -1;
      if (got == 0) return Damaged(path.string(), " is truncated");
      if (got < 0 && errno == EINTR && file.valid()) continue;
      if (got < 0) return CannotRead(path, errno);
      target = target.subspan(got);
      offset += got;
    }
    return absl::OkStatus();
  });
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

absl::StatusOr<std::vector<FolderEntry>> ListFolder(const fs::path& folder) {
  std::vector<FolderEntry> entries;
  SK_RETURN_IF_ERROR(Retrying([&] {
    entries.clear();
    std::error_code error;
    for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
      // These use the type that the listing gave, where there is one. An entry may have vanished.
      std::error_code ignored;
      fs::file_type type = fs::file_type::unknown;
      if (at->is_symlink(ignored)) {
        type = fs::file_type::symlink;
      } else if (at->is_directory(ignored)) {
        type = fs::file_type::directory;
      } else if (at->is_regular_file(ignored)) {
        type = fs::file_type::regular;
      }
      entries.push_back({at->path().filename(), type});
    }
    if (error == std::errc::no_such_file_or_directory) {
      return absl::NotFoundError(folder.string() + " is missing");
    }
    if (error && absl::IsDataLoss(CannotRead(folder, error.value()))) {
      return Invalid("cannot read ", folder.string(), ": ", error.message(),
                     ". Give a directory of checkpoints.");
    }
    return error ? CannotRead(folder, error.value()) : absl::OkStatus();
  }));
  return entries;
}

bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

fs::path RealPath(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  return error ? path : real;
}

absl::Status MakeFolder(const fs::path& folder) {
  if (mkdir(folder.c_str(), 0777) == 0) return absl::OkStatus();
  if (errno != EEXIST) return CannotWrite(folder);
  return absl::AlreadyExistsError(folder.string() + " exists");
}

absl::Status EnsureFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  errno = error.value();
  return error ? CannotWrite(folder) : absl::OkStatus();
}

absl::Status MakeMarker(const fs::path& path, absl::string_view note) {
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.valid()) return CannotWrite(path);
  if (!note.empty()) std::ignore = write(file.get(), note.data(), note.size());
  return absl::OkStatus();
}

absl::StatusOr<absl::Time> ModificationTime(const fs::path& path) {
  const auto attributes = AttributesOf(path);
  if (attributes.ok()) return absl::TimeFromTimespec(attributes->st_mtim);
  const absl::Status& failure = attributes.status();
  return absl::IsDataLoss(failure) ? absl::NotFoundError(failure.message()) : failure;
}

absl::Status Touch(const fs::path& path) {
  return utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0 ? absl::OkStatus() : CannotChange(path);
}

absl::Status RemoveFile(const fs::path& path) {
  return unlink(path.c_str()) == 0 ? absl::OkStatus() : CannotChange(path);
}

bool RemoveIfEmpty(const fs::path& folder) { return rmdir(folder.c_str()) == 0 || errno == ENOENT; }

absl::Status SyncFolder(const fs::path& folder) {
  const FileDescriptor file(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have no such call, and no need of one.
  const bool synced = file.valid() && (fsync(file.get()) == 0 || errno == EINVAL ||
                                       errno == ENOSYS || errno == ENOTSUP);
  return synced ? absl::OkStatus() : CannotWrite(folder);
}

}  // namespace shardkeep
