#include "worker/negotiation.h"

#include <algorithm>

#include "common/wire.h"

namespace shardkeep {

template <typename Request>
auto Negotiation::Call(Request request) const {
  return surroundings_.membership.Call(std::move(request), surroundings_.options.timeout, check_);
}

absl::Status Negotiation::Offer(const v1::Open& open) {
  spec_ = FromProto(open.spec());
  ranks_.assign(open.group().begin(), open.group().end());
  self_ = static_cast<int>(std::find(ranks_.begin(), ranks_.end(), surroundings_.options.rank) -
                           ranks_.begin());
  v1::OfferModelRequest request;  // The coordinator checks it.
  *request.mutable_group() = open.group();
  request.set_ticket(ToWire(ticket_));
  *request.mutable_spec() = open.spec();
  SK_ASSIGN_OR_RETURN(proposal_, Call(std::move(request)));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ShardStore>> Negotiation::Answer() {
  absl::StatusOr<std::unique_ptr<ShardStore>> store = Allocate();
  v1::AnswerPlanRequest request;
  *request.mutable_model() = proposal_.model();
  if (!store.ok()) {
    *request.mutable_refusal() = ToProto(WithContext(
        absl::StrCat("rank ", surroundings_.options.rank, " refuses the plan"), store.status()));
  }
  SK_RETURN_IF_ERROR(Call(std::move(request)).status());
  return store;
}

absl::StatusOr<std::unique_ptr<ShardStore>> Negotiation::Allocate() const {
  SK_ASSIGN_OR_RETURN(Plan plan, Plan::Make(spec_, static_cast<int>(ranks_.size())));
  if (plan.digest() != proposal_.plan_digest()) {
    return Refused("it derives another plan than the coordinator. Run one release everywhere.");
  }
  if (plan.device() != surroundings_.device.info().kind) {
    return Refused("the model is for the device ", NameOf(plan.device()), ", which it lacks.");
  }
  return ShardStore::Create(std::move(plan), self_, surroundings_.options, surroundings_.telemetry);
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
