#pragma once

#include <functional>
#include <memory>

#include "worker/step/generation_scope.h"
#include "worker/step/model_state.h"

namespace shardkeep {

// Gets the shards that a proposed layout gives this worker, from their owners or twins, and
// connects the new generation. It needs no trainer.
class ShardFetch {
 public:
  ShardFetch(const WorkerOptions& options, Membership& membership, Telemetry& telemetry,
             ModelState& model)
      : options_(options), membership_(membership), telemetry_(telemetry), model_(model) {}

  // `response` has the proposal. On success `scope` has its data plane.
  absl::StatusOr<std::shared_ptr<ShardSet>> Run(v1::RecoverResponse response, OfferId offer_id,
                                                GenerationScope& scope);

 private:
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
};

// Asks the other workers for the spec of a kept model that this worker is new to.
absl::StatusOr<ModelSpec> FetchSpec(const WorkerOptions& options, const Membership& membership,
                                    ModelId model, const std::function<absl::Status()>& check);

}  // namespace shardkeep
