#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

#include "worker/service/trainer_attachment.h"
#include "worker/service/worker_recovery.h"
#include "worker/step/trainer_endpoint.h"

namespace shardkeep {

// The life of one model on a worker, on a thread of its own: negotiation, one generation or, if it
// is kept, many, and then failure or leaving. Thread-safe.
class ModelRuntime final : private WorkerRecovery::Host {
 public:
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               v1::Open open, Reply reply);
  // One that the job keeps already, and that this worker is new to. It has no trainer yet.
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               ModelId id);
  ~ModelRuntime() override;

  // Whether it is kept, and waits for a trainer.
  bool orphaned() const;
  // Gives it one, unless that has another model.
  absl::Status Adopt(const v1::Open& open, Reply reply);
  void Deliver(v1::TrainerMessage request) { attachment_.Deliver(std::move(request)); }
  // The trainer has finished with the model, or has `crashed`. Peers that need it hear `reason`.
  void Leave(const std::string& reason, bool crashed = false);
  // Breaks off all work for good, and tells the trainer.
  void Fail(const absl::Status& status);
  // The same, once the worker has lost its lease. The seat is then no longer this model's to leave.
  void Evict(const absl::Status& status);

  // Known once the coordinator has proposed a plan.
  std::optional<ModelId> id() const;
  void OnView(const v1::ModelView& news);
  // For the Peer service. Null between generations, and then without a generation until connected.
  std::shared_ptr<GenerationScope> scope() const;
  absl::StatusOr<std::string> ReadForPeer(const v1::ReadRequest& request) const;
  absl::StatusOr<v1::ReadMetadataResponse> ReadMetadataForPeer(
      const v1::ReadMetadataRequest& request) const;

  bool kept() const { return model_.kept && !thread_done_; }
  bool has_trainer() const { return attachment_.attached(); }
  bool at_work() const { return !thread_done_ && !resting_; }
  // Whether neither the trainer nor any peer needs the model any more. Until then its connections
  // stay open, since closing one can discard what a slower peer has not read yet.
  bool spent() const;

 private:
  absl::Status Check() const override;
  bool HasTrainer() const override { return attachment_.attached() && !dismissed_; }
  std::shared_ptr<GenerationScope> NextScope(uint64_t generation) override;
  void OnDismissed() override;

  void Run(absl::Status ending);
  absl::Status Open(const v1::Open& open, Reply reply);
  absl::Status Inherit();
  void SetSpec(ModelSpec spec);
  absl::Status RunSteps(GenerationScope& scope, const TrainerEndpoint& trainer,
                        ShardVersion version);
  bool CanOutlive(const absl::Status& ending) const;
  std::optional<v1::RecoverRequest::Fault> EndScope(const absl::Status& ending);
  absl::Status Rescue(GenerationScope& scope, const v1::Keeping& keeping);
  // NCCL does not say which peer has failed. If one has, the coordinator will within a lease.
  void AwaitCulprit(const GenerationScope& scope) const;
  void Finish(const absl::Status& ending);
  void ReportDeparture();
  absl::StatusOr<std::shared_ptr<Shard>> FindShare(const v1::Share& share) const;

  const WorkerOptions& options_;
  Membership& membership_;
  Telemetry& telemetry_;
  Device& device_ = *options_.backend.device;
  const OfferId offer_id_{RandomId()};
  TrainerAttachment attachment_;
  ModelState model_{options_, telemetry_};
  std::atomic<bool> peers_done_ = false;
  std::atomic<bool> dismissed_ = false;
  std::atomic<bool> evicted_ = false;
  std::atomic<bool> resting_ = false;  // Its trainer has left, and its work is done.
  std::atomic<bool> thread_done_ = false;

  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool has_spec_ ABSL_GUARDED_BY(mutex_) = false;  // The estate's never changes after that.
  std::optional<ModelId> id_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ReportRequest::Leave> departure_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace shardkeep
