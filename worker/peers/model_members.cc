#include "worker/peers/model_members.h"

#include "common/sharding/wire.h"

namespace shardkeep {

ModelMembers::ModelMembers(const Negotiation& negotiation)
    : division_(negotiation.division()), everyone_(negotiation.group()) {
  const auto host_of = [&](int rank) { return negotiation.directory().hosts(rank); };
  on_this_host_ =
      static_cast<int>(std::ranges::count(everyone_.ranks, host_of(everyone_.own_rank()), host_of));
}

absl::StatusOr<ModelMembers> ModelMembers::Exchange(Negotiation& negotiation) {
  ModelMembers members(negotiation);
  const Division& division = members.division_;
  const auto key = [](int part) { return absl::StrCat("part/", part); };
  if (division.parts() > 1 && members.leads_part()) {
    SK_RETURN_IF_ERROR(negotiation.Put(key(members.cell().part()),
                                       ToProto(negotiation.spec()).SerializeAsString()));
  }
  std::vector<Catalog::Part> parts;
  for (const int leader : division.leaders()) {
    const v1::Cell& other = division.cell(leader);
    parts.push_back({negotiation.spec().tensors, other.stage(), members.everyone_.ranks[leader]});
    if (other.part() == members.cell().part()) continue;
    SK_ASSIGN_OR_RETURN(const std::string bytes, negotiation.Get(key(other.part())));
    v1::ModelSpec proto;
    if (!proto.ParseFromString(bytes)) return absl::InternalError("a part's spec is garbled.");
    ModelSpec spec = FromProto(proto);
    SK_RETURN_IF_ERROR(Validate(spec));
    parts.back().tensors = std::move(spec.tensors);
  }
  SK_ASSIGN_OR_RETURN(members.catalog_, Catalog::Make(parts));
  return members;
}

}  // namespace shardkeep
