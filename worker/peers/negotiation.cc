#include "worker/peers/negotiation.h"

#include <algorithm>

#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/sharding/worker_directory.h"
#include "worker/peers/vote_tree.h"

namespace shardkeep {

PeerGroup GroupOf(const v1::Layout& layout, const v1::Keeping& keeping,
                  const v1::Directory& directory, const WorkerOptions& options) {
  PeerGroup group{.job = options.job,
                  .model = ModelId{keeping.model_id()},
                  .generation = GenerationId{keeping.generation()},
                  .ranks = RanksOf(layout),
                  .twins = std::vector(layout.holders_size(), -1),
                  .self = PlaceOf(layout, options.rank).value_or(-1),
                  .timeout = options.timeout,
                  .credentials = options.credentials};
  for (int place = 0; place < layout.holders_size(); ++place) {
    const v1::Layout::Holder& holder = layout.holders(place);
    const bool lost = holder.incarnation() == 0;
    group.addresses.push_back(lost ? "" : directory.peer_addresses(holder.rank()));
    if (holder.has_twin_of()) group.twins.at(holder.twin_of()) = place;
  }
  return group;
}

template <typename Request>
auto Negotiation::Call(Request request) const {
  return membership_.Call(std::move(request), options_.timeout, check_);
}

absl::Status Negotiation::Offer(const v1::Open& open) {
  spec_ = FromProto(open.spec());
  ranks_.assign(open.group().begin(), open.group().end());
  self_ = static_cast<int>(std::find(ranks_.begin(), ranks_.end(), options_.rank) - ranks_.begin());
  twins_.assign(ranks_.size(), -1);
  v1::OfferModelRequest request;  // The coordinator validates it.
  *request.mutable_group() = open.group();
  request.set_offer_id(ToWire(offer_id_));
  *request.mutable_spec() = open.spec();
  *request.mutable_ties() = open.ties();
  SK_ASSIGN_OR_RETURN(proposal_, Call(std::move(request)));
  SK_ASSIGN_OR_RETURN(directory_, TakeDirectory(proposal_, ranks_));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Shard>> Negotiation::Answer(Telemetry& telemetry) {
  absl::StatusOr<std::shared_ptr<Shard>> store = Allocate(telemetry);
  v1::AnswerPlanRequest request;
  *request.mutable_model() = proposal_.model();
  if (!store.ok()) {
    *request.mutable_refusal() = ToProto(
        WithContext(absl::StrCat("rank ", options_.rank, " refuses the plan"), store.status()));
  }
  SK_RETURN_IF_ERROR(Call(std::move(request)).status());
  return store;
}

absl::StatusOr<std::shared_ptr<Shard>> Negotiation::Allocate(Telemetry& telemetry) const {
  const auto members = static_cast<int>(division().ShardGroupOf(self_).size());
  SK_ASSIGN_OR_RETURN(Plan plan, Plan::Make(spec_, members));
  if (plan.digest() != proposal_.plan_digest()) {
    return Refused("it derives another plan than the coordinator. Run one release everywhere.");
  }
  if (plan.device() != options_.backend.device->info().kind) {
    return Refused("the model is for the device ", NameOf(plan.device()), ", which it lacks.");
  }
  return Shard::Create(std::move(plan), division().SliceOf(self_), ShardStore::Role::kOwner,
                       options_, telemetry);
}

absl::Status Negotiation::AwaitParent() {
  if (division().parts() == 1) return absl::OkStatus();
  SK_RETURN_IF_ERROR(Put(absl::StrCat("voting/", self_), ""));
  return Get(absl::StrCat("voting/", VoteTree::ParentOf(self_))).status();
}

void Negotiation::Adopt(const ModelSpec& spec, const v1::RecoverResponse& response,
                        v1::Directory directory) {
  const v1::Keeping& keeping = response.keeping();
  const PeerGroup group = GroupOf(keeping.proposal(), keeping, directory, options_);
  spec_ = spec;
  ranks_ = group.ranks;
  twins_ = group.twins;
  self_ = group.self;
  proposal_.mutable_model()->set_id(ToWire(group.model));
  proposal_.mutable_model()->set_generation(ToWire(group.generation));
  proposal_.set_transport(response.transport());
  *proposal_.mutable_cells() = response.cells();
  directory_ = std::move(directory);
}

PeerGroup Negotiation::group() const {
  PeerGroup group{.job = options_.job,
                  .model = ModelId{proposal_.model().id()},
                  .generation = GenerationId{proposal_.model().generation()},
                  .ranks = ranks_,
                  .twins = twins_,
                  .self = self_,
                  .timeout = options_.timeout,
                  .credentials = options_.credentials};
  for (const int rank : ranks_) group.addresses.push_back(directory_.peer_addresses(rank));
  return group;
}

absl::Status Negotiation::Put(const std::string& key, const std::string& value) {
  v1::PutRendezvousRequest request;
  *request.mutable_model() = proposal_.model();
  request.set_key(key);
  request.set_value(value);
  return Call(std::move(request)).status();
}

absl::StatusOr<std::string> Negotiation::Get(const std::string& key) {
  v1::GetRendezvousRequest request;
  *request.mutable_model() = proposal_.model();
  request.set_key(key);
  SK_ASSIGN_OR_RETURN(const auto response, Call(std::move(request)));
  return response.value();
}

}  // namespace shardkeep
