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
  // Returns the last model that was kept, even if it has ended, unless it has been dropped.
  std::shared_ptr<ModelRuntime> LastKept();
  // What has become of the last kept model, if it has stopped. It is known even once that is
  // dropped.
  std::optional<v1::StopOutcome> LastOutcome();
  // Returns null if there is no such model.
  std::shared_ptr<ModelRuntime> Find(ModelId id);
  // Whether any model may still have work to do.
  bool AnyAtWork();
  // Whether any model holds its shards and, unless it is kept, is connected to its peers.
  bool AnyConnected();
  // Fails and drops all models, and joins no more.
  void Clear(const absl::Status& reason);

  std::vector<ModelId> HeldModels() override;
  void OnView(const v1::HeartbeatResponse& view) override;
  v1::Progress progress() const override { return telemetry_.progress(); }
  bool OnDisowned(const absl::Status& reason) override;

 private:
  using Models = std::vector<std::shared_ptr<ModelRuntime>>;

  Models TakeAll();
  void NoteOutcomes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Inherit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const WorkerOptions& options_;
  Telemetry& telemetry_;
  absl::Mutex mutex_;
  Membership* membership_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Set while it serves.
  uint64_t last_kept_ ABSL_GUARDED_BY(mutex_) = 0;  // The last kept model that was joined.
  std::optional<v1::StopOutcome> last_outcome_ ABSL_GUARDED_BY(mutex_);
  Models models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
