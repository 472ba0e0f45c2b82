#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/diagnosis.h"
#include "common/base/logging.h"
#include "common/sharding/wire.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Readings = std::map<int, absl::StatusOr<Reading>>;

constexpr size_t kMostRows = 32;

std::string Percent(double share) { return absl::StrFormat("%.0f%%", 100 * std::min(share, 1.0)); }

// Leaves out a worker that was replaced between the readings, since its counters have restarted.
std::map<int, Activity> ActivitiesOf(const v1::Job& earlier, const Readings& before,
                                     const v1::Job& job, const Readings& after) {
  std::map<int, Activity> activities;
  for (const auto& [rank, reading] : after) {
    if (reading.ok() && before.contains(rank) && before.at(rank).ok() &&
        earlier.members(rank).incarnation() == job.members(rank).incarnation()) {
      activities[rank] = Activity::Between(before.at(rank)->response, reading->response);
    }
  }
  return activities;
}

void PrintTotals(const v1::Job& job, const std::map<int, Activity>& activities) {
  Activity total;
  for (const auto& [rank, activity] : activities) {
    total.steps = std::max(total.steps, activity.steps);
    total.samples += activity.samples;
    total.tokens += activity.tokens;
    for (const auto& [stage, share] : activity.busy) total.busy[stage] += share;
    for (const auto& [stage, share] : activity.exposed) total.exposed[stage] += share;
  }
  absl::PrintF("job %s: %.2f steps/s, %.0f samples/s, %.0f tokens/s\n", Printable(job.name()),
               total.steps, total.samples, total.tokens);
  std::string state = DescribeWait(job);
  if (state.empty()) state = DescribePhase(job.keeping());
  absl::PrintF("%s\n\n", Printable(state.empty() ? Diagnose(activities) : state));
  static constexpr absl::string_view kRow = "%-11s %6s %8s %8s\n";
  absl::PrintF(kRow, "STAGE", "BUSY", "EXPOSED", "OVERLAP");
  const auto members = static_cast<double>(activities.size());
  for (const auto& [stage, busy] : total.busy) {
    if (busy <= 0) continue;
    absl::PrintF(kRow, Printable(stage), Percent(busy / members),
                 Percent(total.exposed[stage] / members),
                 Percent(std::max(0.0, 1 - total.exposed[stage] / busy)));
  }
}

void PrintRanks(const v1::Job& job, const Readings& readings,
                const std::map<int, Activity>& activities) {
  std::vector<int> ranks;
  for (const v1::Member& member : job.members()) {
    if (member.roster_state() != v1::ROSTER_STATE_REMOVED) ranks.push_back(member.rank());
  }
  // If there are too many ranks, show those that do not answer, and then the slowest.
  std::ranges::stable_sort(ranks, {}, [&](int rank) {
    return activities.contains(rank) ? activities.at(rank).peer_wait : -1;
  });
  const size_t hidden = ranks.size() - std::min(ranks.size(), kMostRows);
  ranks.resize(ranks.size() - hidden);
  std::ranges::sort(ranks);
  absl::PrintF("\n%-5s %-9s %-8s %-20s %9s %9s %8s %10s %10s\n", "RANK", "STATE", "STEP", "HOST",
               "TOKENS/S", "LOSS", "BLOCKED", "PEER WAIT", "MEMORY");
  for (const int rank : ranks) {
    const v1::Member& member = job.members(rank);
    absl::PrintF("%-5d %-9s %-8d %-20.20s ", rank, StateOf(member), member.progress().steps(),
                 Printable(member.worker().hostname()));
    if (!activities.contains(rank)) {
      const bool silent = readings.contains(rank) && !readings.at(rank).ok();
      absl::PrintF("%s\n", Printable(silent ? readings.at(rank).status().message() : "-"));
      continue;
    }
    const Activity& activity = activities.at(rank);
    const v1::InspectResponse& now = readings.at(rank)->response;
    absl::PrintF("%9.0f %9s %8s %10s %6d MiB\n", activity.tokens,
                 std::isnan(now.loss()) ? "-" : absl::StrFormat("%.4g", now.loss()),
                 Percent(activity.blocked), Percent(activity.peer_wait), now.memory_bytes() >> 20);
  }
  if (hidden > 0) absl::PrintF("and %d faster ones\n", hidden);
}

}  // namespace

void TopOptions::AddTo(Flags& flags) {
  target.AddTo(flags);
  flags.Add({"--interval", "Seconds over which each view is taken"}, interval, 0.1, 3600.0);
  flags.Add({"--count", "How many views to print; 0 goes on in a terminal, and is 1 elsewhere"},
            count, 0, 1'000'000);
}

absl::Status ShowTop(const TopOptions& options) {
  const bool live = options.count == 0 && isatty(STDOUT_FILENO) != 0;
  SK_ASSIGN_OR_RETURN(Target target, Target::Connect(options.target));
  SK_ASSIGN_OR_RETURN(v1::Job earlier, target.FindJob());
  Readings before = target.Inspect(earlier, absl::ZeroDuration());
  for (int view = 0; live || view < std::max(options.count, 1); ++view) {
    absl::SleepFor(absl::Seconds(options.interval));
    SK_ASSIGN_OR_RETURN(v1::Job job, target.FindJob());
    if (std::ranges::none_of(job.members(), HasWorker)) {
      absl::PrintF("job %s has ended\n", Printable(job.name()));
      break;
    }
    Readings after = target.Inspect(job, absl::ZeroDuration());
    const std::map<int, Activity> activities = ActivitiesOf(earlier, before, job, after);
    absl::PrintF("%s", live ? "\033[H\033[2J" : view > 0 ? "\n" : "");
    PrintTotals(job, activities);
    PrintRanks(job, after, activities);
    std::cout.flush();
    earlier = std::move(job);
    before = std::move(after);
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
