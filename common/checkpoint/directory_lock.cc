#include "common/checkpoint/directory_lock.h"

#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/clock.h"
#include "common/base/digest.h"
#include "common/base/ids.h"
#include "common/base/limits.h"
#include "common/base/logging.h"
#include "common/checkpoint/files.h"
#include "common/checkpoint/folder.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kRenewalInterval = absl::Seconds(2);
constexpr absl::Duration kLeaseLength = absl::Seconds(6);
// How long a live holder is given, in case its job is just ending.
constexpr absl::Duration kGraceForHolder = absl::Seconds(2);
constexpr absl::Duration kPollInterval = absl::Milliseconds(100);
constexpr const char* kLeasePrefix = ".shardkeep-lock";

// All of this is in the file's name, which appears atomically, and even on a full disk.
struct Lease {
  static std::optional<Lease> Parse(absl::string_view name) {
    Lease lease;
    const auto fields = lease.Fields();
    if (!absl::ConsumePrefix(&name, kLeasePrefix)) return std::nullopt;
    const std::vector<absl::string_view> texts = absl::StrSplit(name, '-', absl::SkipEmpty());
    bool valid = texts.size() == fields.size();
    for (size_t i = 0; valid && i < fields.size(); ++i) {
      valid = absl::SimpleHexAtoi(texts[i], fields[i]);
    }
    return valid ? std::optional(lease) : std::nullopt;
  }

  std::string Name() {
    std::string name = kLeasePrefix;
    for (const uint64_t* field : Fields()) absl::StrAppend(&name, "-", absl::Hex(*field));
    return name;
  }

  std::array<uint64_t*, 7> Fields() {
    return {&since_ns, &job, &run, &directory, &pid_space, &pid, &start_ticks};
  }

  uint64_t since_ns = 0;  // It comes first, and decides between two jobs that start together.
  uint64_t job = 0;
  uint64_t run = 0;
  uint64_t directory = 0;  // A digest of its path, since the file may be copied along with it.
  uint64_t pid_space = 0;
  uint64_t pid = 0;
  uint64_t start_ticks = 0;  // With this, a pid that is used again is not taken for the holder.
};

// Returns a number that two processes share only if they see the same process ids in /proc.
uint64_t OwnPidSpace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const bool own_proc = fs::read_symlink("/proc/self", error) == std::to_string(getpid());
  const std::string space = fs::read_symlink("/proc/self/ns/pid", error);
  if (boot.empty() || space.empty() || !own_proc) return RandomId();
  return Digest().AddText(boot).AddText(space).value();
}

// Returns when the process started, zero if it has ended, and nothing if it is hidden from us.
std::optional<uint64_t> StartTicksOf(pid_t pid) {
  if (pid <= 0 || (kill(pid, 0) != 0 && errno == ESRCH)) return 0;
  std::string line;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), line);
  // proc(5) lists the fields. These are the ones after the command's name.
  constexpr size_t kState = 0;
  constexpr size_t kStartTime = 19;
  const std::vector<std::string> fields =
      absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
  uint64_t ticks = 0;
  if (fields.size() <= kStartTime || !absl::SimpleAtoi(fields[kStartTime], &ticks)) {
    return std::nullopt;
  }
  return fields[kState] == "Z" ? 0 : ticks;
}

struct Holder {
  enum class State { kGone, kAlive, kRecentlyAlive };

  fs::path file;
  Lease lease;
  absl::Time renewed;
  State state = State::kRecentlyAlive;
};

Holder::State StateOf(const Holder& holder, const Lease& own, absl::Time now) {
  const Lease& lease = holder.lease;
  if (lease.pid_space == own.pid_space) {
    const std::optional<uint64_t> ticks = StartTicksOf(static_cast<pid_t>(lease.pid));
    if (ticks && ticks != lease.start_ticks) return Holder::State::kGone;
    if (ticks && lease.directory == own.directory) return Holder::State::kAlive;
  }
  return now - holder.renewed > kLeaseLength ? Holder::State::kGone : Holder::State::kRecentlyAlive;
}

// Returns the holders of the leases beside `own_file`, and removes those that have ended.
absl::StatusOr<std::vector<Holder>> OtherHolders(const fs::path& own_file) {
  const Lease own = *Lease::Parse(own_file.filename().string());
  // Our own lease tells the time by the file system's clock, which may not be this host's.
  const absl::StatusOr<absl::Time> now = ModificationTime(own_file);
  const auto entries = ListFolder(own_file.parent_path());
  if (!now.ok() || !entries.ok()) {
    return Unavailable("cannot lock ", own_file.parent_path().string(), ": ",
                       (now.ok() ? entries.status() : now.status()).message());
  }
  std::vector<Holder> holders;
  for (const FolderEntry& entry : *entries) {
    const std::optional<Lease> lease = Lease::Parse(entry.name);
    const fs::path file = own_file.parent_path() / entry.name;
    if (!lease || file == own_file) continue;
    const absl::StatusOr<absl::Time> renewed = ModificationTime(file);
    if (absl::IsNotFound(renewed.status())) continue;
    Holder holder{file, *lease, renewed.value_or(*now)};
    holder.state = StateOf(holder, own, *now);
    if (holder.state == Holder::State::kGone) {
      RemoveFile(file).IgnoreError();
    } else {
      holders.push_back(std::move(holder));
    }
  }
  return holders;
}

absl::Status InUseBy(const Holder& holder) {
  std::string who(std::min<int64_t>(SizeOfFile(holder.file).value_or(0), kMaxTextBytes / 4), ' ');
  ReadAt(holder.file, 0, BytesIn(who)).IgnoreError();
  return absl::AlreadyExistsError(absl::StrCat(
      holder.file.parent_path().string(), " is in use by another job", who.empty() ? "" : ": ",
      Printable(who), ". Give each job a directory of its own, or wait for that one to end."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<DirectoryLock>> DirectoryLock::Acquire(const fs::path& directory,
                                                                      const Owner& owner) {
  // Each job makes its file before it looks for others, so that one of any two sees the other.
  SK_ASSIGN_OR_RETURN(std::unique_ptr<DirectoryLock> lock, Join(directory, owner));
  SK_RETURN_IF_ERROR(lock->AwaitOtherJobs());
  return lock;
}

absl::StatusOr<std::unique_ptr<DirectoryLock>> DirectoryLock::Join(const fs::path& directory,
                                                                   const Owner& owner) {
  if (IsCheckpoint(directory)) {
    return Invalid(directory.string(), " is a checkpoint. Save into the directory that holds it.");
  }
  SK_RETURN_IF_ERROR(Storage::Of(directory).EnsureFolder(directory));
  Lease lease{.since_ns = static_cast<uint64_t>(absl::GetCurrentTimeNanos()),
              .job = owner.job,
              .run = owner.run,
              .directory = Digest().AddText(RealPath(directory).string()).value(),
              .pid_space = OwnPidSpace(),
              .pid = static_cast<uint64_t>(getpid()),
              .start_ticks = StartTicksOf(getpid()).value_or(0)};
  const fs::path file = directory / lease.Name();
  SK_RETURN_IF_ERROR(
      WithContext("cannot save into " + directory.string(), MakeMarker(file, owner.description)));
  return std::make_unique<DirectoryLock>(file, owner);
}

DirectoryLock::DirectoryLock(fs::path file, Owner owner)
    : file_(std::move(file)), owner_(std::move(owner)), renewer_([this] { Renew(); }) {}

DirectoryLock::~DirectoryLock() {
  released_.Notify();
  renewer_.join();
  RemoveFile(file_).IgnoreError();
}

bool DirectoryLock::held() const { return !absl::IsNotFound(ModificationTime(file_).status()); }

absl::StatusOr<std::set<uint64_t>> DirectoryLock::LiveRuns() const {
  SK_ASSIGN_OR_RETURN(const std::vector<Holder> holders, OtherHolders(file_));
  std::set<uint64_t> runs = {owner_.run};
  for (const Holder& holder : holders) runs.insert(holder.lease.run);
  return runs;
}

absl::Status DirectoryLock::AwaitOtherJobs() const {
  const Deadline grace(kGraceForHolder);
  const Deadline lease(kLeaseLength);
  const Deadline withdrawal(2 * kLeaseLength);
  std::map<fs::path, absl::Time> first_seen;
  while (true) {
    SK_ASSIGN_OR_RETURN(const std::vector<Holder> holders, OtherHolders(file_));
    bool waiting = false;
    for (const Holder& holder : holders) {
      if (holder.lease.job == owner_.job || holder.lease.run == owner_.run) continue;
      const bool renewed =
          first_seen.emplace(holder.file, holder.renewed).first->second != holder.renewed;
      const bool alive = renewed || holder.state == Holder::State::kAlive;
      // A job that came after this one is about to withdraw.
      if (alive && (holder.file < file_ ? grace : withdrawal).passed()) return InUseBy(holder);
      if (alive || !lease.passed()) {
        waiting = true;
      } else {
        RemoveFile(holder.file).IgnoreError();
      }
    }
    if (!waiting) return absl::OkStatus();
    absl::SleepFor(kPollInterval);
  }
}

void DirectoryLock::Renew() {
  while (!released_.WaitForNotificationWithTimeout(kRenewalInterval)) {
    // A lease that has been removed is not made again here, since another job may have the lock.
    const absl::Status touched = Storage::Of(file_).Touch(file_);
    if (touched.ok() || absl::IsNotFound(touched)) continue;
    // Some mounts of object stores can only replace a file.
    if (RemoveFile(file_).ok()) MakeMarker(file_, owner_.description).IgnoreError();
  }
}

}  // namespace shardkeep
