#include <algorithm>
#include <iostream>

#include "client/cli/commands.h"
#include "common/base/clock.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {

void DrainOptions::AddTo(Flags& flags) {
  flags.Add({"RANK,--rank", "The member that leaves"}, rank, 0, kMaxMembers - 1);
  flags.Add({"--host", "In place of a rank: all members on this host"}, host);
  target.AddTo(flags);
  flags.Add({"--timeout", "Seconds to wait until they have left"}, timeout, 1.0, 1e6);
}

absl::Status Drain(const DrainOptions& options) {
  if ((options.rank >= 0) == !options.host.empty()) {
    return Invalid("say who leaves: give a RANK, as `shardkeep status` shows it, or a --host.");
  }
  SK_ASSIGN_OR_RETURN(Target target, Target::Connect(options.target));
  SK_ASSIGN_OR_RETURN(v1::Job job, target.FindJob());
  v1::DrainRequest request;
  request.set_job(job.name());
  std::vector<int> ranks;
  for (const v1::Member& member : job.members()) {
    const bool on_host = !options.host.empty() && member.worker().hostname() == options.host;
    if (member.roster_state() != v1::ROSTER_STATE_REMOVED &&
        (on_host || member.rank() == options.rank)) {
      ranks.push_back(member.rank());
    }
  }
  if (ranks.empty()) {
    return Invalid("job \"", job.name(), "\" has no such member. `shardkeep status` lists them.");
  }
  request.mutable_ranks()->Add(ranks.begin(), ranks.end());
  SK_RETURN_IF_ERROR(target.client().Call(request, {.timeout = absl::Seconds(5)}).status());

  for (const Deadline deadline(absl::Seconds(options.timeout)); !deadline.passed();
       absl::SleepFor(absl::Milliseconds(50))) {
    job = target.FindJob().value_or(v1::Job());
    if (job.members_size() <= ranks.back()) continue;
    const auto in = [&](v1::RosterState roster_state) {
      return std::ranges::count(ranks, roster_state,
                                [&](int rank) { return job.members(rank).roster_state(); });
    };
    if (in(v1::ROSTER_STATE_REMOVED) == std::ssize(ranks)) {
      std::cout << NameRanks(ranks) << " left job " << job.name() << ", which has "
                << RosterOf(job).size() << " member(s) now.\n";
      return absl::OkStatus();
    }
    if (in(v1::ROSTER_STATE_ACTIVE) == 0) continue;
    return Aborted(job.has_keeping()
                       ? "the job could not go on without it: " + job.keeping().cause()
                       : "the training has ended meanwhile.");
  }
  return TimedOut("the members have not left yet, and will go on trying. See `shardkeep status`.");
}

}  // namespace shardkeep
