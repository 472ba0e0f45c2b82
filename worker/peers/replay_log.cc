#include "worker/peers/replay_log.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <cstdlib>

#include "common/base/logging.h"

namespace shardkeep {
namespace {

constexpr size_t kReplayMemoryBytes = 64 << 20;
constexpr size_t kBytesOfAnEntry = 128;

struct SpilledExtent {
  int64_t offset = 0;
  int64_t size = 0;  // Zero for a number that has no result.
};

off_t PlaceOfExtent(uint64_t number) { return static_cast<off_t>(number * sizeof(SpilledExtent)); }

std::string SpillDirectory() {
  const char* const chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
}

absl::StatusOr<FileDescriptor> MakeUnlinkedFile() {
  std::string path = SpillDirectory() + "/shardkeep-replay-XXXXXX";
  FileDescriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file.valid()) return SystemError("cannot make a file in ", SpillDirectory());
  unlink(path.c_str());
  return file;
}

}  // namespace

void ReplayLog::Add(uint64_t number, const std::string& result) {
  // A trainer that replays its collectives adds them again.
  if (Find(number).value_or(std::nullopt) == result) return;
  const absl::MutexLock lock(&mutex_);
  in_memory_.erase(number);
  if (memory_bytes_ + kBytesOfAnEntry + result.size() <= kReplayMemoryBytes) {
    memory_bytes_ += kBytesOfAnEntry + result.size();
    in_memory_[number] = result;
  } else if (loss_) {
    loss_->last = std::max(loss_->last, number);
  } else if (const absl::Status status = WriteToDisk(number, result); !status.ok()) {
    loss_ = {number, number, status};
    LogWarning("the results of further collectives are not kept for restarts: ", status.message());
  }
}

absl::StatusOr<std::optional<std::string>> ReplayLog::Find(uint64_t number) {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = in_memory_.find(number); found != in_memory_.end()) return found->second;
  SpilledExtent extent;
  if (spill_ &&
      pread(spill_->extents.get(), &extent, sizeof(extent), PlaceOfExtent(number)) ==
          sizeof(extent) &&
      extent.size > 0) {
    std::string result(extent.size, '\0');
    if (pread(spill_->results.get(), result.data(), result.size(), extent.offset) == extent.size) {
      return result;
    }
    return SystemError("cannot read the result of a collective back from ", SpillDirectory());
  }
  if (!loss_ || number < loss_->first || number > loss_->last) return std::nullopt;
  return Exhausted("a restarted trainer needs the result of an earlier collective, which was not ",
                   "kept: ", loss_->cause.message(), ". Set TMPDIR to a disk with more room.");
}

void ReplayLog::Clear() {
  const absl::MutexLock lock(&mutex_);
  in_memory_.clear();
  memory_bytes_ = 0;
  spill_.reset();
  loss_.reset();
}

absl::Status ReplayLog::WriteToDisk(uint64_t number, const std::string& result) {
  if (!spill_) {
    SK_ASSIGN_OR_RETURN(FileDescriptor results, MakeUnlinkedFile());
    SK_ASSIGN_OR_RETURN(FileDescriptor extents, MakeUnlinkedFile());
    spill_ = Spill{std::move(results), std::move(extents), 0};
  }
  const SpilledExtent extent{spill_->bytes, std::ssize(result)};
  // Checkpoints may need the same disk, and they matter more.
  struct statvfs disk {};
  const bool crowded =
      fstatvfs(spill_->results.get(), &disk) == 0 &&
      std::cmp_less(disk.f_bavail * disk.f_frsize, extent.offset + 2 * extent.size);
  errno = ENOSPC;  // A short write sets none.
  if (crowded ||
      pwrite(spill_->results.get(), result.data(), result.size(), extent.offset) != extent.size ||
      pwrite(spill_->extents.get(), &extent, sizeof(extent), PlaceOfExtent(number)) !=
          sizeof(extent)) {
    return SystemError("cannot write more than ", extent.offset, " bytes to ", SpillDirectory());
  }
  spill_->bytes += extent.size;
  return absl::OkStatus();
}

}  // namespace shardkeep
