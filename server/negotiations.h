#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/proposal.h"
#include "server/rendezvous_store.h"
#include "server/revisions.h"
#include "server/spec_cache.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// The groups and models of one job: from offers, over the plan, to the last member's leaving.
// A part of JobState, which has checked the callers; its comment explains "waiting" results.
class Negotiations {
 public:
  // Drops the models of `job` that were still gathering offers, since specs are not stored. Their
  // workers are still calling, and so offer again.
  Negotiations(v1::Job& job, Revisions& revisions);

  absl::StatusOr<v1::OfferModelResponse> Offer(const v1::OfferModelRequest& request);
  absl::StatusOr<v1::AnswerPlanResponse> Answer(const v1::AnswerPlanRequest& request);
  absl::StatusOr<v1::PutRendezvousResponse> Put(const v1::PutRendezvousRequest& request);
  absl::StatusOr<v1::GetRendezvousResponse> Get(const v1::GetRendezvousRequest& request);

  void Leave(int rank, const v1::ReportRequest::Leave& leave);
  // Returns the model's first failure.
  v1::Error Fault(int rank, const v1::ReportRequest::Fault& fault);

  // Running models go on: the member's worker sees its work through, and then leaves them.
  void OnTrainerEnded(int rank);
  void OnWorkerEnded(int rank);
  // The same for a job that keeps its model.
  void FailReshardChannelsOf(int rank);

  v1::ModelView News(uint64_t model_id, int rank) const;
  // Those that the member has not left, and that run or have failed.
  std::vector<uint64_t> SettledModelsOf(int rank);
  const v1::Directory& directory();

  // For a kept model, which is in the default group.
  const v1::Model* FindInDefaultGroup(uint64_t model_id) const;
  bool HasDeparted(uint64_t model_id, int rank) const;
  // Begins a generation, and returns it.
  uint64_t Renew(uint64_t model_id);
  // Makes the default group of these members, each with its ticket.
  absl::Status ReplaceParticipants(uint64_t model_id, const std::vector<int>& ranks,
                                   const std::vector<uint64_t>& offer_ids);
  // Forgets the model, and leaves the default group to these members.
  void Retire(uint64_t model_id, const std::vector<int>& ranks);

 private:
  // A member's seat in a model. Empty if `model` is null.
  struct Place {
    v1::Group* group = nullptr;
    v1::Model* model = nullptr;
    int participant = 0;
  };
  // What is not stored.
  struct Transient {
    std::map<int, ModelOffer> offers;  // By seat.
    RendezvousStore rendezvous;
  };

  v1::Model& KeptModel(uint64_t model_id);
  std::vector<Place> PlacesOf(int rank);
  Place FindByOfferId(int rank, uint64_t offer_id);
  absl::StatusOr<Place> FindCurrent(int rank, const v1::ModelRef& ref);
  absl::StatusOr<v1::Group*> FindOrAddGroup(const std::vector<int>& ranks);
  absl::StatusOr<Place> AddParticipant(const v1::OfferModelRequest& request);
  absl::Status ProposeIfComplete(const v1::Group& group, v1::Model& model);
  void Fail(const Place& place, const absl::Status& status);
  void Vacate(const Place& place, int rank);
  void RemoveAbandonedModels();

  v1::Job& job_;
  Revisions& revisions_;
  SpecCache specs_;
  v1::Directory directory_;
  uint64_t directory_revision_ = 0;
  std::map<uint64_t, Transient> transient_;  // By model id.
};

}  // namespace shardkeep
