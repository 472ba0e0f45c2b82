#include "common/net/local_secret.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "common/base/ids.h"

namespace shardkeep {
namespace {

// A maker uses the first of these that works, and a reader looks in all. The first ones do not
// depend on the environment, which may differ between two shells.
std::vector<std::filesystem::path> SecretDirectories() {
  const std::string name = absl::StrCat("shardkeep-secrets-", geteuid());
  std::vector<std::filesystem::path> directories;
  for (const char* base : std::initializer_list<const char*>{
           "/tmp", "/dev/shm", "/var/tmp", std::getenv("XDG_RUNTIME_DIR"), std::getenv("TMPDIR")}) {
    if (base != nullptr && *base == '/') directories.push_back(std::filesystem::path(base) / name);
  }
  return directories;
}

bool IsPrivate(const FileDescriptor& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 && status.st_uid == geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

// Anyone can make a directory of this name, so it is checked, and then used by its descriptor.
absl::StatusOr<FileDescriptor> OpenPrivateDirectory(const std::filesystem::path& path) {
  FileDescriptor directory(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!directory.valid()) return SystemError("cannot open ", path.string());
  if (!IsPrivate(directory)) return Refused(path.string(), " is not private to this user");
  return directory;
}

// A file's name is this and a random part. Each network namespace has its own loopback.
std::string KeyOf(const std::string& numeric_host, int port) {
  struct stat network {};
  if (IsLoopback({numeric_host, 0}).value_or(false)) stat("/proc/self/ns/net", &network);
  return absl::StrCat(numeric_host, "_", port, "_", network.st_ino, "_");
}

struct SecretEntry {
  std::string name;
  std::string secret;
  bool stale;
};

// Leaves out the files that are still being written, whose makers may not have locked them yet.
std::vector<SecretEntry> ReadSecrets(const std::filesystem::path& path,
                                     const FileDescriptor& directory) {
  std::vector<SecretEntry> entries;
  std::error_code ignored;
  for (const auto& listed : std::filesystem::directory_iterator(path, ignored)) {
    const std::string name = listed.path().filename();
    const FileDescriptor file(
        openat(directory.get(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    std::string secret(Credentials::kSecretBytes, '\0');
    if (IsPrivate(file) && read(file.get(), secret.data(), secret.size()) == std::ssize(secret)) {
      entries.push_back({name, secret, flock(file.get(), LOCK_SH | LOCK_NB) == 0});
    }
  }
  return entries;
}

}  // namespace

LocalSecret::File::~File() {
  unlinkat(directory.get(), name.c_str(), 0);
  rmdir(directory_path.c_str());
}

LocalSecret LocalSecret::MakeUnlessSet(Credentials& credentials) {
  LocalSecret made;
  if (credentials.unset()) credentials.token = made.secret_ = Credentials::NewSecret();
  return made;
}

void LocalSecret::Complete(Credentials& credentials, const Address& coordinator) {
  if (credentials.any()) return;
  std::vector<std::string> keys = NumericHosts(coordinator).value_or(std::vector<std::string>());
  for (std::string& key : keys) key = KeyOf(key, coordinator.port);
  for (const std::filesystem::path& path : SecretDirectories()) {
    const absl::StatusOr<FileDescriptor> directory = OpenPrivateDirectory(path);
    if (!directory.ok()) continue;
    for (const SecretEntry& entry : ReadSecrets(path, *directory)) {
      const auto names = [&](const std::string& key) { return entry.name.starts_with(key); };
      if (entry.stale || std::ranges::none_of(keys, names)) continue;
      credentials.token = entry.secret;
      return;
    }
  }
}

absl::Status LocalSecret::Publish(const Address& coordinator) {
  if (!made()) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> hosts, NumericHosts(coordinator));
  absl::Status first_failure;
  for (const std::filesystem::path& directory : SecretDirectories()) {
    // A job that ends removes the directory while it is empty, so one failure means little.
    for (int attempt = 0; attempt < 3; ++attempt) {
      const absl::Status status = WriteInto(directory, KeyOf(hosts.front(), coordinator.port));
      if (status.ok()) return status;
      first_failure.Update(status);
    }
  }
  return Unavailable("`shardkeep status` will not reach this job, since its secret cannot be ",
                     "stored: ", first_failure.message(),
                     ". Make room in /tmp or /dev/shm, or give --token-file.");
}

absl::Status LocalSecret::WriteInto(const std::filesystem::path& directory,
                                    const std::string& key) {
  if (mkdir(directory.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return SystemError("cannot make ", directory.string());
  }
  SK_ASSIGN_OR_RETURN(FileDescriptor opened, OpenPrivateDirectory(directory));
  for (const SecretEntry& entry : ReadSecrets(directory, opened)) {
    if (entry.stale) unlinkat(opened.get(), entry.name.c_str(), 0);
  }
  auto file = std::make_unique<File>();
  file->directory_path = directory;
  file->directory = std::move(opened);
  file->name = absl::StrCat(key, absl::Hex(RandomId()));
  file->locked = FileDescriptor(openat(file->directory.get(), file->name.c_str(),
                                       O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file->locked.valid() || flock(file->locked.get(), LOCK_EX | LOCK_NB) != 0 ||
      write(file->locked.get(), secret_.data(), secret_.size()) != std::ssize(secret_)) {
    return SystemError("cannot write in ", directory.string());
  }
  file_ = std::move(file);
  return absl::OkStatus();
}

}  // namespace shardkeep
