#pragma once

#include <optional>

#include "worker/agenda.h"
#include "worker/gather_schedule.h"
#include "worker/step_context.h"

namespace shardkeep {

// One vote that changes state, from the moment at which all members have met for it.
class Commit {
 public:
  // `totals` is that meeting's, and `next` what the commit would leave beside the tensors.
  Commit(const StepContext& context, const v1::Step& step, Agenda& totals,
         ShardStore::Progress next)
      : context_(context),
        holding_(context.generation.holding()),
        step_(step),
        totals_(totals),
        next_(std::move(next)) {}

  // Prepares this member and its twin, and votes. `gathers` are the next step's, if it is the
  // first.
  absl::StatusOr<v1::Decision> Decide(GatherSchedule::Gathers gathers);
  // Says how it has ended.
  Outcome Describe(const v1::Decision& decision, v1::Stepped& stepped) const;
  // Starts the update and the broadcast. The gate opens at `version` behind them.
  absl::Status Apply(const v1::Decision& decision, uint64_t version);

 private:
  // The result is an objection, and the status a fault.
  absl::StatusOr<std::optional<v1::Error>> Prepare();
  absl::StatusOr<v1::Decision> Vote(v1::Ballot ballot, Span& span);
  std::vector<int> BucketsWithGradients() const;
  absl::Status Broadcast(uint64_t version);

  const StepContext& context_;
  Holding& holding_;
  const v1::Step& step_;
  Agenda& totals_;
  const ShardStore::Progress next_;
};

}  // namespace shardkeep
