#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "common/base/file_descriptor.h"
#include "common/base/mapping.h"
#include "common/checkpoint/storage.h"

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
    return absl::NotFoundError(path.string() + " is missing");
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

// Writes past the page cache where the file system allows it. Filling that cache costs many times
// the processor time, which the training would lose.
class LocalFile final : public Storage::Sink {
 public:
  LocalFile(fs::path path, FileDescriptor file, Mapping block)
      : path_(std::move(path)), file_(std::move(file)), block_(std::move(block)) {
    SetDirect(true);
  }

  absl::Status Append(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const std::span<std::byte> room = block_.bytes().subspan(bytes_ % kBlockBytes);
      const std::span<const std::byte> part = bytes.first(std::min(bytes.size(), room.size()));
      std::memcpy(room.data(), part.data(), part.size());
      bytes_ += std::ssize(part);
      bytes = bytes.subspan(part.size());
      if (part.size() == room.size()) SK_RETURN_IF_ERROR(WriteBlock(kBlockBytes));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    SetDirect(false);  // The rest is not aligned.
    SK_RETURN_IF_ERROR(WriteBlock(bytes_ % kBlockBytes));
    if (fsync(file_.get()) != 0) return CannotWrite(path_);
    // It will hardly be read here again, and its pages count against a container's memory.
    posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED);
    return absl::OkStatus();
  }

 private:
  void SetDirect(bool direct) {
    direct_ = fcntl(file_.get(), F_SETFL, direct ? O_DIRECT : 0) == 0 && direct;
  }

  absl::Status WriteBlock(size_t size) {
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

  fs::path path_;
  FileDescriptor file_;
  Mapping block_;  // Holds what follows the last whole block.
  bool direct_ = false;
  int64_t bytes_ = 0;
};

class FileSystem final : public Storage {
 public:
  // Opening the file shows that it is readable, and makes NFS ask its server for the attributes.
  absl::StatusOr<Attributes> Describe(const Path& path) override {
    struct stat attributes {};
    SK_RETURN_IF_ERROR(Retrying([&] {
      const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
      if (!file.valid() || fstat(file.get(), &attributes) != 0) return CannotRead(path, errno);
      return S_ISREG(attributes.st_mode) ? absl::OkStatus() : CannotRead(path, EISDIR);
    }));
    return Attributes{attributes.st_size, absl::TimeFromTimespec(attributes.st_mtim)};
  }

  absl::Status Read(const Path& path, int64_t offset, std::span<std::byte> target) override {
    // Each try opens the file anew, which is the cure for a stale NFS handle.
    return Retrying([&] {
      const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
      while (!target.empty()) {
        const ssize_t got =
            file.valid() ? pread(file.get(), target.data(), target.size(), offset) : -1;
        if (got == 0) return absl::DataLossError(path.string() + " is truncated");
        if (got < 0 && errno == EINTR && file.valid()) continue;
        if (got < 0) return CannotRead(path, errno);
        target = target.subspan(got);
        offset += got;
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::vector<FolderEntry>> List(const Path& folder) override {
    std::vector<FolderEntry> entries;
    SK_RETURN_IF_ERROR(Retrying([&] {
      entries.clear();
      std::error_code error;
      for (fs::directory_iterator at(folder, error), end; !error && at != end;
           at.increment(error)) {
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
      if (error && absl::IsNotFound(CannotRead(folder, error.value()))) {
        return Invalid("cannot read ", folder.string(), ": ", error.message(),
                       ". Give a directory of checkpoints.");
      }
      return error ? CannotRead(folder, error.value()) : absl::OkStatus();
    }));
    return entries;
  }

  absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& path) override {
    FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file.valid()) return CannotWrite(path);
    SK_ASSIGN_OR_RETURN(Mapping block, Mapping::Private(kBlockBytes));
    return std::make_unique<LocalFile>(path, std::move(file), std::move(block));
  }

  absl::Status MakeMarker(const Path& path, absl::string_view note) override {
    const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file.valid()) return CannotWrite(path);
    if (!note.empty()) std::ignore = write(file.get(), note.data(), note.size());
    return absl::OkStatus();
  }

  absl::Status Touch(const Path& path) override {
    return utimensat(AT_FDCWD, path.c_str(), nullptr, 0) == 0 ? absl::OkStatus()
                                                              : CannotChange(path);
  }

  absl::Status Remove(const Path& path) override {
    return unlink(path.c_str()) == 0 ? absl::OkStatus() : CannotChange(path);
  }

  absl::Status MakeFolder(const Path& folder) override {
    if (mkdir(folder.c_str(), 0777) == 0) return absl::OkStatus();
    if (errno != EEXIST) return CannotWrite(folder);
    return absl::AlreadyExistsError(folder.string() + " exists");
  }

  absl::Status EnsureFolder(const Path& folder) override {
    std::error_code error;
    fs::create_directories(folder, error);
    errno = error.value();
    return error ? CannotWrite(folder) : absl::OkStatus();
  }

  absl::Status SyncFolder(const Path& folder) override {
    const FileDescriptor file(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // Some network file systems have no such call, and no need of one.
    const bool synced = file.valid() && (fsync(file.get()) == 0 || errno == EINVAL ||
                                         errno == ENOSYS || errno == ENOTSUP);
    return synced ? absl::OkStatus() : CannotWrite(folder);
  }

  bool RemoveIfEmpty(const Path& folder) override {
    return rmdir(folder.c_str()) == 0 || errno == ENOENT;
  }
};

}  // namespace

Storage& LocalStorage() {
  static auto* const storage = new FileSystem;
  return *storage;
}

}  // namespace shardkeep
