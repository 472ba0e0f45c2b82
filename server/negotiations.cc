#include "server/negotiations.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/sharding/division.h"
#include "common/sharding/wire.h"
#include "common/sharding/worker_directory.h"
#include "common/status.h"
#include "server/transport_choice.h"

namespace shardkeep {
namespace {

// In a new generation, a member whose trainer has left completes only the opening sync round.
constexpr uint64_t kSyncsAtStart = 1;
constexpr int kBitsForRevisions = 20;

template <typename Predicate>
std::vector<int> RanksWhere(const v1::Group& group, const v1::Model& model, Predicate predicate) {
  std::vector<int> ranks;
  for (int participant = 0; participant < model.participants_size(); ++participant) {
    if (predicate(model.participants(participant))) ranks.push_back(group.ranks(participant));
  }
  return ranks;
}

template <typename Predicate>
void RemoveModelsWhere(v1::Job& job, Predicate predicate) {
  for (v1::Group& group : *job.mutable_groups()) {
    auto& models = *group.mutable_models();
    for (int i = models.size(); i-- > 0;) {
      if (predicate(models[i])) models.DeleteSubrange(i, 1);
    }
  }
}

std::vector<int> RanksOf(const v1::Group& group) {
  return {group.ranks().begin(), group.ranks().end()};
}

// Returns the departure that lets `rank` complete the fewest sync rounds. A member of another part
// limits only the rounds that span all parts.
std::optional<v1::Departure> DepartureFor(const v1::Group& group, const v1::Model& model,
                                          int rank) {
  const auto own = std::ranges::find(group.ranks(), rank) - group.ranks().begin();
  std::optional<v1::Departure> first;
  for (int participant = 0; participant < model.participants_size(); ++participant) {
    if (!model.participants(participant).has_departure()) continue;
    v1::Departure departure = model.participants(participant).departure();
    if (own < model.cells_size() &&
        model.cells(participant).part() != model.cells(static_cast<int>(own)).part()) {
      departure.set_syncs(departure.syncs() | kSyncsOfAPart);
    }
    if (!first || departure.syncs() < first->syncs()) first = std::move(departure);
  }
  return first;
}

absl::Status EndedBeforeStart(const v1::Member& member) {
  return Aborted(member.reason(), ", so the group cannot form. Look at rank ", member.rank(),
                 "'s output for the cause.");
}

}  // namespace

Negotiations::Negotiations(v1::Job& job, Revisions& revisions) : job_(job), revisions_(revisions) {
  RemoveModelsWhere(
      job_, [](const v1::Model& model) { return model.phase() == v1::MODEL_PHASE_GATHERING; });
}

absl::StatusOr<v1::OfferModelResponse> Negotiations::Offer(const v1::OfferModelRequest& request) {
  if (request.offer_id() == 0) return Invalid("an offer's id must not be zero.");
  Place place = FindByOfferId(request.caller().rank(), request.offer_id());
  if (place.model == nullptr) {
    SK_ASSIGN_OR_RETURN(place, AddParticipant(request));
    if (absl::Status status = ProposeIfComplete(*place.group, *place.model); !status.ok()) {
      Fail(place, status);
    }
  }

  const v1::Model& model = *place.model;
  if (model.has_error()) return FromProto(model.error());
  if (model.phase() == v1::MODEL_PHASE_GATHERING) {
    const auto absent = [](const v1::Participant& participant) {
      return participant.offer_id() == 0;
    };
    return TimedOut("waiting for ", NameRanks(RanksWhere(*place.group, model, absent)),
                    " to open \"", model.name(),
                    "\". Every rank of a group must wrap its models in the same order.");
  }
  v1::OfferModelResponse response;
  response.mutable_model()->set_id(model.id());
  response.mutable_model()->set_generation(model.generation());
  response.set_plan_digest(model.cells().empty() ? model.plan_digest()
                                                 : model.cells(place.participant).plan_digest());
  *response.mutable_cells() = model.cells();
  response.set_transport(model.transport());
  *response.mutable_directory() = directory();
  return response;
}

absl::StatusOr<Negotiations::Place> Negotiations::AddParticipant(
    const v1::OfferModelRequest& request) {
  const int rank = request.caller().rank();
  const std::vector<int> ranks(request.group().begin(), request.group().end());
  SK_RETURN_IF_ERROR(CheckGroup(ranks, rank, job_.members_size()));
  SK_ASSIGN_OR_RETURN(std::shared_ptr<const ModelSpec> spec, specs_.Get(request.spec()));
  SK_ASSIGN_OR_RETURN(v1::Group* const group, FindOrAddGroup(ranks));

  const int participant =
      static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  auto& models = *group->mutable_models();
  const auto open = std::find_if(models.begin(), models.end(), [&](const v1::Model& model) {
    return model.phase() == v1::MODEL_PHASE_GATHERING &&
           model.participants(participant).offer_id() == 0 &&
           model.reshard_channel() == spec->reshard_channel;
  });
  v1::Model* model = open == models.end() ? nullptr : &*open;
  if (model == nullptr && models.size() >= kMaxModelsPerGroup) {
    return Exhausted("a group holds at most ", kMaxModelsPerGroup, " models. Close some first.");
  }
  revisions_.TouchQuietly();
  if (model == nullptr) {
    model = models.Add();
    // Workers of an earlier job of this name must not take the model for theirs.
    model->set_id((job_.serial() << kBitsForRevisions) + job_.revision());
    model->set_name(spec->name);
    model->set_reshard_channel(spec->reshard_channel);
    for (size_t i = 0; i < ranks.size(); ++i) model->add_participants();
  }
  model->mutable_participants(participant)->set_offer_id(request.offer_id());
  transient_[model->id()].offers[participant] = {std::move(spec), request.ties()};
  return Place{group, model, participant};
}

absl::Status Negotiations::ProposeIfComplete(const v1::Group& group, v1::Model& model) {
  for (const int rank : group.ranks()) {
    if (HasEnded(job_.members(rank))) return EndedBeforeStart(job_.members(rank));
  }
  auto& offers = transient_[model.id()].offers;
  if (std::ssize(offers) < group.ranks_size()) return absl::OkStatus();

  std::vector<ModelOffer> all;
  all.reserve(offers.size());
  for (const auto& [participant, offer] : offers) all.push_back(offer);
  SK_RETURN_IF_ERROR(PlanModel(SpanOf(group.ranks()), all, model));
  SK_ASSIGN_OR_RETURN(const v1::Transport transport, ChooseTransport(job_, RanksOf(group)));
  model.set_phase(v1::MODEL_PHASE_PROPOSED);
  model.set_generation(group.generation());
  model.set_transport(transport);
  offers.clear();
  revisions_.Touch();
  return absl::OkStatus();
}

absl::StatusOr<v1::AnswerPlanResponse> Negotiations::Answer(const v1::AnswerPlanRequest& request) {
  SK_ASSIGN_OR_RETURN(const Place place, FindCurrent(request.caller().rank(), request.model()));
  v1::Model& model = *place.model;
  if (request.has_refusal()) {
    Fail(place, FromProto(request.refusal()));
    return FromProto(model.error());
  }
  if (!model.participants(place.participant).accepted()) {
    model.mutable_participants(place.participant)->set_accepted(true);
    revisions_.TouchQuietly();
  }
  const std::vector<int> silent =
      RanksWhere(*place.group, model,
                 [](const v1::Participant& participant) { return !participant.accepted(); });
  if (!silent.empty()) return TimedOut("waiting for ", NameRanks(silent), " to accept the plan.");
  if (model.phase() != v1::MODEL_PHASE_RUNNING) revisions_.Touch();
  model.set_phase(v1::MODEL_PHASE_RUNNING);
  return v1::AnswerPlanResponse();
}

absl::StatusOr<v1::PutRendezvousResponse> Negotiations::Put(
    const v1::PutRendezvousRequest& request) {
  SK_RETURN_IF_ERROR(CheckName("a rendezvous key", request.key()));
  SK_ASSIGN_OR_RETURN(const Place place, FindCurrent(request.caller().rank(), request.model()));
  SK_RETURN_IF_ERROR(transient_[place.model->id()].rendezvous.Put(request.key(), request.value()));
  return v1::PutRendezvousResponse();
}

absl::StatusOr<v1::GetRendezvousResponse> Negotiations::Get(
    const v1::GetRendezvousRequest& request) {
  SK_RETURN_IF_ERROR(CheckName("a rendezvous key", request.key()));
  SK_ASSIGN_OR_RETURN(const Place place, FindCurrent(request.caller().rank(), request.model()));
  v1::GetRendezvousResponse response;
  SK_ASSIGN_OR_RETURN(*response.mutable_value(),
                      transient_[place.model->id()].rendezvous.Get(request.key()));
  return response;
}

void Negotiations::Leave(int rank, const v1::ReportRequest::Leave& leave) {
  const Place place = FindByOfferId(rank, leave.offer_id());
  if (place.model == nullptr) return;
  v1::Participant& participant = *place.model->mutable_participants(place.participant);
  if (place.model->phase() == v1::MODEL_PHASE_GATHERING) {
    participant.Clear();
    transient_[place.model->id()].offers.erase(place.participant);
  } else {
    *participant.mutable_departure() = leave.departure();
    participant.mutable_departure()->set_rank(rank);
    if (leave.generation() != 0 && leave.generation() != place.model->generation()) {
      participant.mutable_departure()->set_syncs(kSyncsAtStart);
    }
    if (place.model->phase() == v1::MODEL_PHASE_PROPOSED) {
      Fail(place, Aborted(leave.departure().reason()));
    }
  }
  revisions_.Touch();
  RemoveAbandonedModels();
}

v1::Error Negotiations::Fault(int rank, const v1::ReportRequest::Fault& fault) {
  const Place place = FindByOfferId(rank, fault.offer_id());
  if (place.model == nullptr) return fault.error();
  Fail(place, FromProto(fault.error()));
  return place.model->error();
}

void Negotiations::OnTrainerEnded(int rank) {
  for (const Place& place : PlacesOf(rank)) {
    if (place.model->phase() != v1::MODEL_PHASE_RUNNING) {
      Fail(place, EndedBeforeStart(job_.members(rank)));
    }
  }
}

void Negotiations::OnWorkerEnded(int rank) {
  for (v1::Group& group : *job_.mutable_groups()) {
    if (std::binary_search(group.ranks().begin(), group.ranks().end(), rank)) {
      group.set_generation(group.generation() + 1);
    }
  }
  for (const Place& place : PlacesOf(rank)) FailWithout(place, rank);
  RemoveAbandonedModels();
}

void Negotiations::FailReshardChannelsOf(int rank) {
  for (const Place& place : PlacesOf(rank)) {
    if (place.model->reshard_channel()) FailWithout(place, rank);
  }
  RemoveAbandonedModels();
}

void Negotiations::FailWithout(const Place& place, int rank) {
  const std::string& reason = job_.members(rank).reason();
  Fail(place, Aborted(reason, ". Look at its host and its log, then start the job again."));
  v1::Departure& departure =
      *place.model->mutable_participants(place.participant)->mutable_departure();
  departure.set_rank(rank);
  departure.set_reason(reason);
}

v1::ModelView Negotiations::ViewFor(uint64_t model_id, int rank) const {
  v1::ModelView view;
  view.set_id(model_id);
  for (const v1::Group& group : job_.groups()) {
    for (const v1::Model& model : group.models()) {
      if (model.id() != model_id) continue;
      view.set_generation(model.generation());
      if (model.has_error()) *view.mutable_error() = model.error();
      if (auto departure = DepartureFor(group, model, rank)) {
        *view.mutable_departure() = *std::move(departure);
      }
      return view;
    }
  }
  if (job_.job_failure().model_id() == model_id && job_.job_failure().has_error()) {
    *view.mutable_error() = job_.job_failure().error();
    view.set_saved(job_.job_failure().outcome().saved());
  }
  view.set_closed(true);
  return view;
}

std::vector<uint64_t> Negotiations::StartedModelsOf(int rank) {
  std::vector<uint64_t> ids;
  for (const auto& [group, model, participant] : PlacesOf(rank)) {
    if (model->phase() >= v1::MODEL_PHASE_RUNNING &&
        model->participants(participant).offer_id() != 0 &&
        !model->participants(participant).has_departure()) {
      ids.push_back(model->id());
    }
  }
  return ids;
}

const v1::Directory& Negotiations::directory() {
  if (std::exchange(directory_revision_, job_.revision()) != job_.revision()) {
    directory_ = DirectoryOf(job_);
  }
  return directory_;
}

const v1::Model* Negotiations::FindInDefaultGroup(uint64_t model_id) const {
  const auto& models = job_.groups(0).models();
  const auto found = std::ranges::find(models, model_id, &v1::Model::id);
  return found == models.end() ? nullptr : &*found;
}

v1::Model& Negotiations::KeptModel(uint64_t model_id) {
  return *std::ranges::find(*job_.mutable_groups(0)->mutable_models(), model_id, &v1::Model::id);
}

bool Negotiations::HasDeparted(uint64_t model_id, int rank) const {
  return std::ranges::any_of(
      FindInDefaultGroup(model_id)->participants(), [&](const v1::Participant& participant) {
        return participant.has_departure() && participant.departure().rank() == rank;
      });
}

bool Negotiations::ForgetDepartures(uint64_t model_id) {
  auto& participants = *KeptModel(model_id).mutable_participants();
  const bool any = std::ranges::any_of(participants, &v1::Participant::has_departure);
  for (v1::Participant& participant : participants) participant.clear_departure();
  return any;
}

uint64_t Negotiations::NextGeneration(uint64_t model_id) {
  v1::Group& group = *job_.mutable_groups(0);
  v1::Model& model = KeptModel(model_id);
  group.set_generation(group.generation() + 1);
  model.set_generation(group.generation());
  for (v1::Participant& participant : *model.mutable_participants()) {
    if (participant.has_departure()) participant.mutable_departure()->set_syncs(kSyncsAtStart);
  }
  transient_.erase(model_id);
  return model.generation();
}

absl::Status Negotiations::ReplaceParticipants(uint64_t model_id, const std::vector<int>& ranks,
                                               const std::vector<uint64_t>& offer_ids) {
  SK_ASSIGN_OR_RETURN(const v1::Transport transport, ChooseTransport(job_, ranks));
  v1::Model& model = KeptModel(model_id);
  const auto old_participants = std::exchange(*model.mutable_participants(), {});
  for (const uint64_t offer_id : offer_ids) {
    const auto old = std::ranges::find(old_participants, offer_id, &v1::Participant::offer_id);
    v1::Participant& participant = *model.add_participants();
    if (old != old_participants.end()) participant = *old;
    participant.set_offer_id(offer_id);
    participant.set_accepted(true);
  }
  model.set_transport(transport);
  *job_.mutable_groups(0)->mutable_ranks() = {ranks.begin(), ranks.end()};
  return absl::OkStatus();
}

void Negotiations::Retire(uint64_t model_id, const std::vector<int>& ranks) {
  RemoveModelsWhere(job_, [&](const v1::Model& model) { return model.id() == model_id; });
  transient_.erase(model_id);
  v1::Group& group = *job_.mutable_groups(0);
  if (group.models().empty()) *group.mutable_ranks() = {ranks.begin(), ranks.end()};
}

std::vector<Negotiations::Place> Negotiations::PlacesOf(int rank) {
  std::vector<Place> places;
  for (v1::Group& group : *job_.mutable_groups()) {
    const auto found = std::lower_bound(group.ranks().begin(), group.ranks().end(), rank);
    if (found == group.ranks().end() || *found != rank) continue;
    for (v1::Model& model : *group.mutable_models()) {
      places.push_back({&group, &model, static_cast<int>(found - group.ranks().begin())});
    }
  }
  return places;
}

Negotiations::Place Negotiations::FindByOfferId(int rank, uint64_t offer_id) {
  for (const Place& place : PlacesOf(rank)) {
    if (offer_id != 0 && place.model->participants(place.participant).offer_id() == offer_id)
      return place;
  }
  return {};
}

absl::StatusOr<Negotiations::Place> Negotiations::FindCurrent(int rank, const v1::ModelRef& ref) {
  for (const Place& place : PlacesOf(rank)) {
    const v1::Model& model = *place.model;
    if (model.id() != ref.id() || model.phase() == v1::MODEL_PHASE_GATHERING) continue;
    if (model.has_error()) return FromProto(model.error());
    if (model.generation() != ref.generation()) {
      return Aborted("generation ", ref.generation(), " of \"", model.name(),
                     "\" is stale: the current one is ", model.generation(), ".");
    }
    return place;
  }
  return absl::NotFoundError(absl::StrCat("rank ", rank, " has no model with id ", ref.id(), "."));
}

absl::StatusOr<v1::Group*> Negotiations::FindOrAddGroup(const std::vector<int>& ranks) {
  for (v1::Group& group : *job_.mutable_groups()) {
    if (std::equal(ranks.begin(), ranks.end(), group.ranks().begin(), group.ranks().end())) {
      return &group;
    }
  }
  if (job_.groups_size() >= kMaxGroups) {
    return Exhausted("a job has at most ", kMaxGroups, " groups. Reuse those that exist.");
  }
  v1::Group* group = job_.add_groups();
  group->mutable_ranks()->Add(ranks.begin(), ranks.end());
  group->set_generation(1);
  return group;
}

void Negotiations::Fail(const Place& place, const absl::Status& status) {
  if (place.model->has_error()) return;
  place.group->set_generation(place.group->generation() + 1);
  place.model->set_generation(place.group->generation());
  place.model->set_phase(v1::MODEL_PHASE_FAILED);
  *place.model->mutable_error() = ToProto(status);
  transient_.erase(place.model->id());
  revisions_.Touch();
}

void Negotiations::RemoveAbandonedModels() {
  RemoveModelsWhere(job_, [&](const v1::Model& model) {
    const bool held =
        std::any_of(model.participants().begin(), model.participants().end(),
                    [](const v1::Participant& participant) {
                      return participant.offer_id() != 0 && !participant.has_departure();
                    });
    if (!held) transient_.erase(model.id());
    return !held;
  });
}

}  // namespace shardkeep
