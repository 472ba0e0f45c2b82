#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "worker/estate.h"
#include "worker/term.h"

namespace shardkeep {

// A worker's side of getting a kept model into its next generation. It needs no trainer.
class Rejoin {
 public:
  // The model that it is for. Called on the thread that runs it.
  class Host {
   public:
    virtual ~Host() = default;
    // Fails when it should be given up.
    virtual absl::Status Check() const = 0;
    // Whether this worker would join the layout, should it be outside.
    virtual bool HasTrainer() const = 0;
    // Ends the last term. Returns a new one, unless `generation` is zero.
    virtual std::shared_ptr<Term> NextTerm(uint64_t generation) = 0;
    // This worker has handed all its state over.
    virtual void OnDismissed() = 0;
  };

  Rejoin(const Surroundings& surroundings, Estate& estate, Host& host, ModelId model,
         Ticket ticket);

  // `fault` is how the last `generation` has ended, if this worker was in it. Returns once a term
  // from the host is connected, and all members hold their state.
  absl::StatusOr<v1::Keeping> Run(uint64_t generation,
                                  std::optional<v1::RecoverRequest::Fault> fault);

 private:
  absl::StatusOr<v1::RecoverResponse> Ask();
  void ReportStanding();
  absl::Status Move(v1::RecoverResponse& response);
  // The layouts are of this worker's shard group, and `holders` are the first's.
  absl::Status MakeRoom(const v1::Layout& from, const v1::Layout& to, const Plan& plan) const;
  absl::StatusOr<std::shared_ptr<Holding>> Fill(const v1::Layout& from, const v1::Layout& to,
                                                const Plan& plan, const PeerGroup& holders,
                                                Term& term, Lane* lane) const;

  const Surroundings& surroundings_;
  Estate& estate_;
  Host& host_;
  v1::RecoverRequest request_;  // The next.
};

// For a worker that is new to a kept model: asks the others what model it is.
absl::StatusOr<ModelSpec> RecallSpec(const Surroundings& surroundings, ModelId model,
                                     const std::function<absl::Status()>& check);

}  // namespace shardkeep
