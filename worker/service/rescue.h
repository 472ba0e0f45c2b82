#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "worker/checkpoint/direct_save.h"
#include "worker/protocol/rescue_plan.h"
#include "worker/step/model_state.h"

namespace shardkeep {

// Saves a kept model whose job stops. It needs no trainer, coordinator or collective, since any of
// them may be why the job stops: the workers call each other. The one of the lowest rank that
// answers leads. It stops the others, asks what they hold, has each shard written by its owner or
// twin, and tells everyone the outcome. If it dies, the next one starts over.
class Rescue {
 public:
  Rescue(const WorkerOptions& options, ModelState& model) : options_(options), model_(model) {}

  struct Order {
    ModelId model;
    std::string reason;
    v1::RecoveryPolicy policy;
    absl::Duration lease;
    std::function<absl::Status()> check;  // Fails when the rescue should be given up.
  };

  // Call this on the model's thread, once its generation has ended. Returns nothing if the job has
  // gone on without this worker.
  std::optional<v1::StopOutcome> Run(const Order& order);

  // The rest is thread-safe. End declares that this worker is done with the model.
  void End();
  // These two serve Peer.Stop, once the request's target has been told, and Peer.WriteShard.
  v1::StopResponse Answer(const v1::StopRequest& request);
  absl::StatusOr<std::string> WriteShard(const v1::WriteShardRequest& request);
  std::optional<v1::StopOutcome> outcome() const;

 private:
  using Responses = std::map<int, absl::StatusOr<v1::StopResponse>>;  // By rank.

  // What the leader has found.
  struct Survey {
    std::optional<RescuePlan> plan;
    std::vector<int> missing;                 // The ranks that take no part.
    std::optional<v1::StopResponse> verdict;  // From a peer, if it makes the save pointless.
  };
  struct Saved {
    std::string where;       // Completes "Its state ...".
    bool resumable = false;  // Whether it is the newest in its directory.
    std::string written;     // The folder, if this save has made one.
    std::string directory;   // Set for a fallback.
  };

  // The addresses of the workers of all layouts that this one holds, by rank.
  std::map<int, std::string> Peers() const;
  v1::StopRequest NewRequest(const Order& order) const;
  Responses CallAll(const Order& order, const v1::StopRequest& request);
  // Waits for the worker at `address` to finish. Returns its last response, unless it has none.
  std::optional<v1::StopResponse> Follow(const Order& order, const std::string& address);
  std::optional<v1::StopOutcome> Lead(const Order& order);
  Survey StopAll(const Order& order);
  static v1::StopOutcome OutcomeOf(const Order& order, const absl::StatusOr<Saved>& saved,
                                   const absl::StatusOr<Saved>& fallback);
  absl::StatusOr<Saved> Save(const Order& order, const Survey& survey,
                             const std::string& directory);
  // Saves in the working directory, when the directory of the job's checkpoints has failed.
  absl::StatusOr<Saved> SaveFallback(const Order& order, const Survey& survey);
  absl::StatusOr<std::string> WriteAll(const Order& order, DirectSave& save, const RescuePlan& plan,
                                       std::string folder);
  absl::StatusOr<std::shared_ptr<ShardSet>> ShardsAt(uint64_t generation, CommitId commit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(shards_mutex_);

  const WorkerOptions& options_;
  ModelState& model_;
  PeerClient peers_{options_.credentials};
  absl::Mutex shards_mutex_;  // Held while the shards are changed or written.
  mutable absl::Mutex mutex_;
  v1::StopResponse response_ ABSL_GUARDED_BY(mutex_);  // What this worker answers to Peer.Stop.
};

}  // namespace shardkeep
