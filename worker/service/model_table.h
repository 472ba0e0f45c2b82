#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/peers/membership.h"
#include "worker/service/model_runtime.h"

namespace shardkeep {

// The models that a worker holds, for a trainer or for its peers. It routes the coordinator's
// updates to them, and drops them when nobody needs them any more. Thread-safe.
class ModelTable final : public Membership::Observer {
 public:
  ModelTable(const WorkerOptions& options, Telemetry& telemetry)
      : options_(options), telemetry_(telemetry) {}
  // From now on, the table also joins the model that the job keeps, if it does not hold it yet.
  void Serve(Membership& membership);
  void Add(std::shared_ptr<ModelRuntime> model);
  // Returns the model that survives faults, or null.
  std::shared_ptr<ModelRuntime> Kept();
  // Returns null if there is no such model.
  std::shared_ptr<ModelRuntime> Find(ModelId id);
  // Whether any model may still have work to do.
  bool AnyAtWork();
  // Whether any model holds its shards, and is connected to its peers.
  bool AnyConnected();
  // Fails and drops all models, and joins no more.
  void Clear(const absl::Status& reason);

  std::vector<ModelId> HeldModels() override;
  void OnView(const v1::HeartbeatResponse& view) override;
  void OnEvicted(const absl::Status& reason) override;

 private:
  using Models = std::vector<std::shared_ptr<ModelRuntime>>;

  Models TakeAll();
  void Inherit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const WorkerOptions& options_;
  Telemetry& telemetry_;
  absl::Mutex mutex_;
  Membership* membership_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Set while it serves.
  uint64_t last_kept_ ABSL_GUARDED_BY(mutex_) = 0;  // The last kept model that was joined.
  Models models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
