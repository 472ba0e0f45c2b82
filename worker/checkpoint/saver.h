#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "worker/checkpoint/snapshot.h"

namespace shardkeep {

struct StepContext;

// Writes a model's checkpoints in the background, one at a time. Not thread-safe.
class Saver {
 public:
  explicit Saver(const Surroundings& surroundings) : surroundings_(surroundings) {}
  ~Saver() { Await(); }

  // Answers Save, on all members together, for the state at the gate's `version`.
  absl::Status Begin(const StepContext& context, const v1::Save& save, uint64_t version);
  // Waits for the one that is being written.
  void Await();

  // The shard is about to change: by a commit, or by a recovery, which breaks the checkpoint off.
  void Unpin();
  void Abandon();

  // Of the last scheduled one that was seen through, well or not. Thread-safe.
  int64_t saved_steps() const { return saved_steps_; }

 private:
  const Surroundings surroundings_;
  std::weak_ptr<Snapshot> snapshot_;
  std::atomic<int64_t> saved_steps_ = 0;
  std::thread thread_;
};

}  // namespace shardkeep
