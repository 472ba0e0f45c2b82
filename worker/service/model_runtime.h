#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <thread>

#include "worker/service/trainer_attachment.h"
#include "worker/service/worker_recovery.h"

namespace shardkeep {

// Runs one model on a worker, on a thread of its own: the negotiation, then one generation or, if
// the model is kept, many, until it fails or its trainer leaves. Thread-safe.
class ModelRuntime final : private WorkerRecovery::Host {
 public:
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               v1::Open open, Reply reply);
  // Joins a model that the job already keeps. It has no trainer until Adopt is called.
  ModelRuntime(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
               ModelId id);
  ~ModelRuntime() override;

  // Whether the model is kept, and waits for a trainer.
  bool orphaned() const;
  // Attaches a trainer to an orphaned model. Fails if the trainer has opened a different model.
  absl::Status Adopt(const v1::Open& open, Reply reply);
  void Deliver(v1::TrainerMessage request) { attachment_.Deliver(std::move(request)); }
  // The trainer has finished with the model, or has `crashed`. Peers that need it hear `reason`.
  void Leave(const std::string& reason, bool crashed = false);
  // The trainer could not set the model up. Unless the model is kept, all members fail with
  // `cause`.
  void FailToStart(const absl::Status& cause);
  // Aborts all work for good, and tells the trainer.
  void Fail(const absl::Status& status);
  // Like Fail, for a worker that has lost its lease. It then has no departure to report.
  void Evict(const absl::Status& status);

  // Returns nothing until the coordinator has proposed a plan.
  std::optional<ModelId> id() const;
  void OnView(const v1::ModelView& view);
  // These serve peers. The scope is null between generations, and has no data plane at first.
  std::shared_ptr<GenerationScope> scope() const;
  absl::StatusOr<std::string> ReadForPeer(const v1::ReadRequest& request) const;
  absl::StatusOr<v1::ReadMetadataResponse> ReadMetadataForPeer(
      const v1::ReadMetadataRequest& request) const;

  bool kept() const { return model_.kept && !thread_done_; }
  bool has_trainer() const { return attachment_.attached(); }
  bool at_work() const { return !thread_done_ && !idle_; }
  // Whether neither the trainer nor any peer needs the model any more. Until then its connections
  // stay open, since closing one can discard what a slower peer has not read yet.
  bool disposable() const;

 private:
  absl::Status Check() const override;
  bool HasTrainer() const override { return attachment_.attached() && !dismissed_; }
  std::shared_ptr<GenerationScope> NextScope(uint64_t generation) override;
  void OnDismissed() override;

  void Run(absl::Status ending);
  absl::Status Open(const v1::Open& open, Reply reply);
  absl::Status Inherit();
  void SetSpec(ModelSpec spec);
  bool CanRecover(const absl::Status& ending) const;
  std::optional<v1::RecoverRequest::Fault> EndScope(const absl::Status& ending);
  absl::Status Rescue(GenerationScope& scope, const v1::Keeping& keeping);
  // NCCL does not say which peer has failed, so this waits a lease for the coordinator to say.
  void AwaitFailedPeer(const GenerationScope& scope) const;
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
  std::atomic<bool> idle_ = false;  // Its trainer has left, and its work is done.
  std::atomic<bool> thread_done_ = false;

  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool has_spec_ ABSL_GUARDED_BY(mutex_) = false;  // Once set, the spec never changes.
  std::optional<ModelId> id_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::ReportRequest::Leave> departure_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<GenerationScope> scope_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace shardkeep
