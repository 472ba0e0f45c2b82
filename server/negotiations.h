#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/proposal.h"
#include "server/rendezvous_store.h"
#include "server/revisions.h"
#include "server/spec_cache.h"
#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

// Tracks the groups and models of one job, from the first offer of a model until its last member
// has left. It is a part of JobState, which checks the callers first. A call that depends on other
// members returns DEADLINE_EXCEEDED, and is repeated.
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

  // Fails the member's models that are not running yet. Its worker finishes the work that is under
  // way in the others, and then leaves them.
  void OnTrainerEnded(int rank);
  // Fails all of the member's models.
  void OnWorkerEnded(int rank);
  // Replaces OnWorkerEnded in a job that keeps its model, since that model survives.
  void FailReshardChannelsOf(int rank);

  v1::ModelView ViewFor(uint64_t model_id, int rank) const;
  // The models that the member has not left, and that are running or have failed.
  std::vector<uint64_t> StartedModelsOf(int rank);
  const v1::Directory& directory();

  // The rest is for a kept model, which is always in the default group.
  const v1::Model* FindInDefaultGroup(uint64_t model_id) const;
  bool HasDeparted(uint64_t model_id, int rank) const;
  // Returns whether any member had left the model.
  bool ForgetDepartures(uint64_t model_id);
  // Begins a generation, and returns it.
  uint64_t NextGeneration(uint64_t model_id);
  // Makes these members the default group. `offer_ids` has one entry for each.
  absl::Status ReplaceParticipants(uint64_t model_id, const std::vector<int>& ranks,
                                   const std::vector<uint64_t>& offer_ids);
  // Forgets the model, and leaves the default group to these members.
  void Retire(uint64_t model_id, const std::vector<int>& ranks);

 private:
  // Locates one member's Participant in a model. If `model` is null, there is none.
  struct Place {
    v1::Group* group = nullptr;
    v1::Model* model = nullptr;
    int participant = 0;
  };
  // The state of a model that is not stored in the database.
  struct Transient {
    std::map<int, ModelOffer> offers;  // By index in the group.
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
  void FailWithout(const Place& place, int rank);
  void RemoveAbandonedModels();

  v1::Job& job_;
  Revisions& revisions_;
  SpecCache specs_;
  v1::Directory directory_;
  uint64_t directory_revision_ = 0;
  std::map<uint64_t, Transient> transient_;  // By model id.
};

}  // namespace shardkeep
