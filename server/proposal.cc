#include "server/proposal.h"

#include "common/base/limits.h"
#include "common/sharding/division.h"
#include "common/sharding/plan.h"
#include "common/status.h"

namespace shardkeep {

absl::Status PlanModel(std::span<const int> ranks, std::span<const ModelOffer> offers,
                       v1::Model& model) {
  std::vector<v1::Ties> ties;
  for (const ModelOffer& offer : offers) ties.push_back(offer.ties);
  SK_ASSIGN_OR_RETURN(Cells cells, Divide(ranks, ties));
  const Division division(cells, static_cast<int>(ranks.size()));
  for (const int leader : division.leaders()) {
    const std::shared_ptr<const ModelSpec>& spec = offers[leader].spec;
    const std::vector<int> part = division.PartOf(leader);
    for (const int member : part) {
      if (offers[member].spec == spec) continue;
      SK_RETURN_IF_ERROR(CheckAgreement(ranks[member], *offers[member].spec, ranks[leader], *spec));
    }
    const int64_t groups = std::ssize(division.SameSliceOwners(leader));
    SK_RETURN_IF_ERROR(
        CheckRange("the number of shard groups", spec->shard_groups, groups, groups));
    SK_ASSIGN_OR_RETURN(const Plan plan,
                        Plan::Make(*spec, static_cast<int>(std::ssize(part) / groups)));
    for (const int member : cells.empty() ? std::vector<int>() : part) {
      cells[member].set_plan_digest(plan.digest());
    }
    if (leader == 0) model.set_plan_digest(plan.digest());
    model.set_buckets(model.buckets() + plan.bucket_count());
    for (const TensorSpec& tensor : spec->tensors) {
      model.set_parameters(model.parameters() + tensor.parameters());
    }
  }
  model.set_level(static_cast<v1::Level>(offers[0].spec->level));
  *model.mutable_cells() = std::move(cells);
  return absl::OkStatus();
}

}  // namespace shardkeep
