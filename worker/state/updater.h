#pragma once

#include <optional>
#include <vector>

#include "common/device/cpu_stream.h"
#include "shardkeep/v1/worker.pb.h"
#include "worker/collectives/lane.h"
#include "worker/protocol/sync_header.h"
#include "worker/state/host_updater.h"
#include "worker/state/shard_store.h"

namespace shardkeep {

// Runs the optimizer on this member's slices.
class Updater {
 public:
  // An update that can no longer fail.
  struct Prepared {
    struct Entry {
      std::optional<Rule> rule;  // None if the new values have come from a trainer.
      const std::string* optimizer;
    };
    std::vector<std::optional<Entry>> tensors;  // Empty for a tensor that does not change.
    std::vector<int> buckets;                   // The buckets that change, in forward order.
    bool finite = true;                         // Whether all the gradients to be used are.
  };

  static absl::StatusOr<std::unique_ptr<Updater>> Create(ShardStore& store, Device& device,
                                                         StageTimer timer, Stage stage);

  // Checks `step`, which must outlive the result, and allocates what it needs. No value changes,
  // so this comes before the vote.
  absl::StatusOr<Prepared> Prepare(const v1::Step& step, SyncHeader& totals);

  // Updates one of `prepared.buckets`. The event is reached when the arena has the new weights.
  std::shared_ptr<Event> Update(const Prepared& prepared, int bucket);
  // Only copies a bucket's weights to the arena. It is for weights that were written.
  std::shared_ptr<Event> Publish(int bucket);
  // Queues a copy of one of a bucket's arrays, in order with that bucket's updates.
  void Copy(int bucket, const ShardStore::Place& source, const ShardStore::Place& target);
  // Records the update in the tensors' histories. `done` is called, on another thread, once all
  // slices have their new values, and the event is reached then.
  std::shared_ptr<Event> Conclude(const Prepared& prepared, std::function<void()> done);
  // Returns the event of a bucket's latest Update or Publish, or null.
  const std::shared_ptr<Event>& LatestOf(int bucket) const { return latest_[bucket]; }
  void Drain();

 private:
  // With offloaded state there are two pipes, which buckets take in turn, so that the copies of one
  // overlap the arithmetic of the other. Otherwise there is one, without a buffer.
  struct Pipe {
    std::unique_ptr<Buffer> staging;  // A slice's gradients and weights, on the host.
    std::unique_ptr<Stream> stream;
  };

  Updater(ShardStore& store, StageTimer timer, Stage stage)
      : store_(store), latest_(store.plan().bucket_count()), timer_(timer), stage_(stage) {}

  Pipe& PipeOf(int bucket) { return pipes_[bucket % pipes_.size()]; }
  std::vector<UpdateTask> TasksFor(const Prepared& prepared, int bucket, const float* gradient,
                                   std::byte* weights) const;
  // Makes the trainers' results the weights, the masters or the state.
  void AdoptResults(const Prepared& prepared, int bucket);
  absl::Status PrepareGroup(const v1::ParameterGroup& group, SyncHeader& totals,
                            Prepared& prepared);

  ShardStore& store_;
  std::optional<HostUpdater> host_;  // Set if a GPU's model is updated on the host.
  std::vector<Pipe> pipes_;
  std::vector<std::shared_ptr<Event>> latest_;
  const StageTimer timer_;
  const Stage stage_;
};

}  // namespace shardkeep
