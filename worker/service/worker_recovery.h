#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/step/generation_scope.h"
#include "worker/step/model_state.h"

namespace shardkeep {

// A worker's side of getting a kept model into its next generation. It needs no trainer.
class WorkerRecovery {
 public:
  // The owner of the model that is being recovered. It is called on the thread that calls Run.
  class Host {
   public:
    virtual ~Host() = default;
    // Fails when the recovery should be given up.
    virtual absl::Status Check() const = 0;
    // Whether a trainer is attached. A worker outside the layout joins it only if one is.
    virtual bool HasTrainer() const = 0;
    // Destroys the last scope. Returns a new one, unless `generation` is zero.
    virtual std::shared_ptr<GenerationScope> NextScope(uint64_t generation) = 0;
    // Called when this worker has handed all its state over.
    virtual void OnDismissed() = 0;
  };

  WorkerRecovery(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
                 ModelState& model, Host& host, ModelId id, OfferId offer_id);

  // `fault` is how the last `generation` ended, if this worker was in it. Returns once a new scope
  // is connected, and all members hold their shards.
  absl::StatusOr<v1::Keeping> Run(uint64_t generation,
                                  std::optional<v1::RecoverRequest::Fault> fault);

 private:
  absl::StatusOr<v1::RecoverResponse> Ask();
  void ReportLastCommit();
  absl::Status Move(v1::RecoverResponse& response);
  // The layouts cover this worker's shard group, and `holders` are the workers of `from`.
  absl::Status MakeRoom(const v1::Layout& from, const v1::Layout& to, const Plan& plan) const;
  absl::StatusOr<std::shared_ptr<ShardSet>> Fill(const v1::Layout& from, const v1::Layout& to,
                                                 const Plan& plan, const PeerGroup& holders,
                                                 GenerationScope& scope, Lane* lane) const;

  const WorkerOptions& options_;
  Membership& membership_;
  Telemetry& telemetry_;
  Device& device_ = *options_.backend.device;
  ModelState& model_;
  Host& host_;
  v1::RecoverRequest request_;  // The next request to the coordinator.
};

// Asks the other workers for the spec of a kept model that this worker is new to.
absl::StatusOr<ModelSpec> FetchSpec(const WorkerOptions& options, const Membership& membership,
                                    ModelId model, const std::function<absl::Status()>& check);

}  // namespace shardkeep
