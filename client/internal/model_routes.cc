// The methods of Model that move whole tensors to and from an optimizer that runs in the trainers.
#include <map>

#include "client/internal/model_impl.h"
#include "common/base/digest.h"
#include "common/sharding/wire.h"

namespace shardkeep {

absl::Status Model::State::Route(std::span<const Move> moves, v1::Route route) {
  SK_RETURN_IF_ERROR(SettleGradients());
  std::vector<v1::Leg> legs;
  std::map<std::pair<int, int>, std::byte*> own;  // By tensor and array.
  Digest digest;
  digest.Add(route.scatter() ? 1 : 0);
  for (const auto& [trainer, tensor, which, data] : moves) {
    SK_RETURN_IF_ERROR(CheckTensor(tensor));
    SK_RETURN_IF_ERROR(CheckIndex("a member", trainer, plan.members()));
    const auto array = static_cast<v1::Leg::Array>(which);
    if (spec.tensors[tensor].dtype != DType::kState || array != v1::Leg::ARRAY_WEIGHTS) {
      SK_RETURN_IF_ERROR(CheckFloat(tensor));
    }
    digest.Add(trainer).Add(tensor).Add(array);
    if (trainer == member) own[{tensor, array}] = static_cast<std::byte*>(data);
    const Placement& placement = plan.placement(tensor);
    for (int bucket = placement.first_bucket; bucket < placement.end_bucket; ++bucket) {
      std::ranges::move(LegsOf(plan, array, tensor, bucket, trainer), std::back_inserter(legs));
    }
  }

  const bool scatters = route.scatter();
  route.set_digest(digest.value());
  const auto rounds = PackIntoRounds(plan, member, legs);
  for (const std::vector<v1::Leg>& round : rounds) {
    SK_ASSIGN_OR_RETURN(const RouteLayout layout, RouteLayout::Make(plan, member, round));
    const auto copy = [&](const RouteLayout::Run& run) {
      const std::span<std::byte> buffer = arena->bytes().subspan(run.offset, run.bytes());
      std::byte* const place =
          own.at({run.leg.tensor(), run.leg.array()}) + run.piece.tensor_offset * run.width;
      scatters ? arena->Copy({place, buffer.size()}, buffer.data()) : arena->Copy(buffer, place);
    };
    if (scatters) std::ranges::for_each(layout.as_trainer, copy);
    v1::TrainerMessage request;
    v1::Route& sent = *request.mutable_route() = std::exchange(route, {});
    sent.set_scatter(scatters);
    sent.mutable_legs()->Add(round.begin(), round.end());
    sent.set_last(&round == &rounds.back());
    SK_ASSIGN_OR_RETURN(const auto answer, channel->Ask(std::move(request)));
    if (answer.routed().has_refusal()) return FromProto(answer.routed().refusal());
    if (!scatters) std::ranges::for_each(layout.as_trainer, copy);
  }
  return absl::OkStatus();
}

absl::Status Model::GatherToTrainers(std::span<const Move> moves,
                                     std::span<const ParameterGroup> groups) {
  v1::Route route;
  for (const ParameterGroup& group : groups) *route.add_groups() = ToProto(group);
  return state_->Route(moves, std::move(route));
}

absl::Status Model::ScatterFromTrainers(std::span<const Move> moves) {
  v1::Route route;
  route.set_scatter(true);
  return state_->Route(moves, std::move(route));
}

}  // namespace shardkeep
