#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common/sharding/division.h"
#include "worker/collectives/rendezvous.h"
#include "worker/peers/membership.h"
#include "worker/peers/peer_group.h"
#include "worker/state/shard.h"

namespace shardkeep {

// Returns the workers of `layout`, which is the stored or the proposed layout of `keeping`.
PeerGroup GroupOf(const v1::Layout& layout, const v1::Keeping& keeping,
                  const v1::Directory& directory, const WorkerOptions& options);

// A worker's side of agreeing on one model through the coordinator. Call Offer and then Answer.
// After that it serves as the rendezvous through which the members connect.
class Negotiation final : public Rendezvous {
 public:
  // `check` fails when the negotiation should be given up.
  Negotiation(const WorkerOptions& options, Membership& membership, OfferId offer_id,
              std::function<absl::Status()> check)
      : options_(options), membership_(membership), offer_id_(offer_id), check_(std::move(check)) {}

  // Waits until all members have offered the same model.
  absl::Status Offer(const v1::Open& open);
  // Allocates for the proposed plan or refuses it, and waits until all members have accepted.
  absl::StatusOr<std::shared_ptr<Shard>> Answer(Telemetry& telemetry);
  // Call this once this member can receive votes. The parts of a model have no collective in
  // common, so with several it waits until this member's parent in the vote tree can too.
  absl::Status AwaitParent();
  // Replaces Offer and Answer in a recovery, by taking the layout that the coordinator proposes.
  void Adopt(const ModelSpec& spec, const v1::RecoverResponse& response, v1::Directory directory);

  // Returns all members, whatever their parts.
  PeerGroup group() const;
  Division division() const { return {proposal_.cells(), static_cast<int>(ranks_.size())}; }
  const ModelSpec& spec() const { return spec_; }
  const std::vector<int>& ranks() const { return ranks_; }
  int self() const { return self_; }
  const v1::OfferModelResponse& proposal() const { return proposal_; }
  const v1::Directory& directory() const { return directory_; }

  absl::Status Put(const std::string& key, const std::string& value) override;
  absl::StatusOr<std::string> Get(const std::string& key) override;

 private:
  absl::StatusOr<std::shared_ptr<Shard>> Allocate(Telemetry& telemetry) const;
  template <typename Request>
  auto Call(Request request) const;

  const WorkerOptions& options_;
  Membership& membership_;
  const OfferId offer_id_;
  const std::function<absl::Status()> check_;
  ModelSpec spec_;
  std::vector<int> ranks_;
  std::vector<int> twins_;
  int self_ = 0;
  v1::OfferModelResponse proposal_;
  v1::Directory directory_;
};

}  // namespace shardkeep
