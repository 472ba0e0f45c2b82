#pragma once

#include <optional>
#include <vector>

#include "shardkeep/v1/worker.pb.h"
#include "worker/agenda.h"
#include "worker/device/cpu_stream.h"
#include "worker/lane.h"
#include "worker/shard_store.h"

namespace shardkeep {

// Runs the optimizer on this member's slices.
class Updater {
 public:
  // An update that can no longer fail.
  struct Prepared {
    struct Entry {
      Rule rule;
      const std::string* optimizer;
    };
    std::vector<std::optional<Entry>> tensors;  // Nothing for one that stays as it is.
    std::vector<int> buckets;                   // Those that change, in forward order.
    bool finite = true;                         // Whether all the gradients to be used are.
  };

  static absl::StatusOr<std::unique_ptr<Updater>> Create(ShardStore& store, Device& device,
                                                         StageTimer timer, Stage stage);

  // Checks `step`, which must outlive the result, and allocates what it needs. No value changes,
  // so this comes before the vote.
  absl::StatusOr<Prepared> Prepare(const v1::Step& step, Agenda& totals);

  // Updates one of `prepared.buckets`. The event is reached when the arena has the new weights.
  std::shared_ptr<Event> Update(const Prepared& prepared, int bucket);
  // Does only the last part of that, for weights that were written.
  std::shared_ptr<Event> Publish(int bucket);
  // Records the update in the tensors' histories. `done` is called, on another thread, once all
  // slices have their new values.
  void Conclude(const Prepared& prepared, std::function<void()> done);

  void Drain() { stream_->Drain(); }

 private:
  Updater(ShardStore& store, Device& device, StageTimer timer, Stage stage)
      : store_(store), stream_(device.NewStream()), timer_(timer), stage_(stage) {}

  std::vector<UpdateTask> TasksFor(const Prepared& prepared, int bucket, const float* gradient,
                                   std::byte* weights) const;
  absl::Status PrepareGroup(const v1::ParameterGroup& group, Agenda& totals, Prepared& prepared);

  ShardStore& store_;
  // Under offload: a slice's gradients and weights on the host, and the thread that waits for them.
  std::unique_ptr<Buffer> staging_;
  CpuStream host_{/*own_thread=*/false};
  const std::unique_ptr<Stream> stream_;
  const StageTimer timer_;
  const Stage stage_;
};

}  // namespace shardkeep
