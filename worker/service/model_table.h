#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/peers/membership.h"
#include "worker/service/model_runtime.h"

namespace shardkeep {

// The models that a worker holds, for a trainer or for its peers. It routes the coordinator's news
// to them, and drops them when they are spent. Thread-safe.
class ModelTable final : public Membership::Observer {
 public:
  ModelTable(const WorkerOptions& options, Telemetry& telemetry)
      : options_(options), telemetry_(telemetry) {}
  // From now on it also hosts the model that the job keeps, should this worker be new to that.
  void Serve(Membership& membership);
  void Add(std::shared_ptr<ModelRuntime> model);
  // The one that outlives faults, or null.
  std::shared_ptr<ModelRuntime> Kept();
  // Null if there is none.
  std::shared_ptr<ModelRuntime> Find(ModelId id);
  // Whether any may still have work to do.
  bool AnyAtWork();
  // Whether any holds its shards, and is connected to its peers.
  bool AnyConnected();
  // Fails and drops them all, and hosts no more.
  void Clear(const absl::Status& reason);

  std::vector<ModelId> HeldModels() override;
  void OnView(const v1::HeartbeatResponse& news) override;
  void OnEvicted(const absl::Status& reason) override;

 private:
  using Models = std::vector<std::shared_ptr<ModelRuntime>>;

  Models TakeAll();
  void Inherit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const WorkerOptions& options_;
  Telemetry& telemetry_;
  absl::Mutex mutex_;
  Membership* membership_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Set while it serves.
  uint64_t last_kept_ ABSL_GUARDED_BY(mutex_) = 0;            // The id of one that has been hosted.
  Models models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
