#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <stop_token>
#include <thread>

#include "worker/base/reply.h"
#include "worker/checkpoint/destinations.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/peers/model_members.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {

// Writes a model's checkpoints in the background, one at a time. Not thread-safe.
class Saver {
 public:
  // What is saved: this member's shard of a model, at the version that it now has.
  struct Source {
    const ModelSpec& spec;
    const ModelMembers& members;
    std::shared_ptr<Shard> shard;
    ShardVersion version;
    bool kept;
  };

  struct Completed {
    int64_t steps;
    std::string path;
  };

  Saver(const WorkerOptions& options, Telemetry& telemetry)
      : options_(options), telemetry_(telemetry), destinations_(options) {}
  ~Saver() { Await(); }

  // All members call this together, before the model is kept. It locks `directory`, if that is not
  // empty, and checks that all can save there. If they cannot, the decision has a refusal.
  absl::StatusOr<v1::Decision> Probe(const std::string& directory, const ModelSpec& spec,
                                     const ModelMembers& members, const CastVote& vote);

  // All members call this together. It replies Done when training may go on, and Saved when the
  // checkpoint has been written, has failed, or has been cancelled by `stop`.
  absl::Status Begin(const v1::Save& save, const Source& source, const CastVote& vote,
                     std::stop_token stop, Reply reply);
  // Waits for the checkpoint that is being written.
  void Await();

  // Call Unpin before a commit changes the shard. Abandon cancels the checkpoint for a recovery.
  void Unpin();
  void Abandon();

  // The step of the last scheduled checkpoint, failed or not, unless cancelled. Thread-safe.
  int64_t saved_steps() const { return saved_steps_; }

 private:
  // Records the outcome of a save, and returns the Saved that reports it.
  v1::WorkerMessage Conclude(const v1::Save& save, const absl::Status& status,
                             const Completed& checkpoint);

  const WorkerOptions& options_;
  Telemetry& telemetry_;
  Destinations destinations_;
  std::weak_ptr<Snapshot> snapshot_;
  std::atomic<int64_t> saved_steps_ = 0;
  std::thread thread_;
};

}  // namespace shardkeep
