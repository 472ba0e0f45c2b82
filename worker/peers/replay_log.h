#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/file_descriptor.h"

namespace shardkeep {

// Keeps the results of a script's collectives by their numbers, for a trainer that is restarted and
// makes them again. The first are kept in memory, and the rest in unlinked temporary files, which
// grow while they leave as much room on their disk as they take. Thread-safe.
class ReplayLog {
 public:
  void Add(uint64_t number, const std::string& result);
  // Returns nothing if it was never added, and says why if it was added but could not be kept.
  absl::StatusOr<std::optional<std::string>> Find(uint64_t number);
  void Clear();

 private:
  struct Spill {
    FileDescriptor results;
    FileDescriptor extents;  // It says, at each number's place, where that result lies.
    int64_t bytes = 0;
  };
  struct Loss {
    uint64_t first;
    uint64_t last;
    absl::Status cause;
  };

  absl::Status WriteToDisk(uint64_t number, const std::string& result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<uint64_t, std::string> in_memory_ ABSL_GUARDED_BY(mutex_);
  size_t memory_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Spill> spill_ ABSL_GUARDED_BY(mutex_);
  std::optional<Loss> loss_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
