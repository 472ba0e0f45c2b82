#pragma once

#include <map>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "common/device/device.h"

namespace shardkeep {

// What a worker shares with its trainer for one model.
struct SharedArena {
  std::shared_ptr<Buffer> buffer;
  std::shared_ptr<Fences> fences;  // Null on a CPU.
};

// Passes arenas from a worker to a trainer in the same process, which cannot import what it has
// exported itself. It keeps none alive. Thread-safe.
class Handoff {
 public:
  // Returns the key, which is not zero.
  uint64_t Put(const SharedArena& arena) {
    const absl::MutexLock lock(&mutex_);
    waiting_[++last_key_] = {arena.buffer, arena.fences};
    return last_key_;
  }

  absl::StatusOr<SharedArena> Take(uint64_t key) {
    const absl::MutexLock lock(&mutex_);
    const auto [buffer, fences] = waiting_[key];
    waiting_.erase(key);
    SharedArena arena{buffer.lock(), fences.lock()};
    if (!arena.buffer) return Aborted("the worker has dropped the model.");
    return arena;
  }

 private:
  absl::Mutex mutex_;
  uint64_t last_key_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::pair<std::weak_ptr<Buffer>, std::weak_ptr<Fences>>> waiting_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
