#include "client/cli/diagnosis.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"

namespace shardkeep {
namespace {

// A smaller share of the time is not worth acting on.
constexpr double kNotable = 0.2;

const char* RemedyFor(const std::string& stage) {
  if (stage == "reduce") return "Try a larger batch, reduce_dtype, or a faster link.";
  if (stage == "vote") return "Look at the network's latency, and at the load on the hosts.";
  if (stage == "update") return "Try a larger batch, or more ranks.";
  if (stage == "broadcast") return "Try param_dtype, broadcast_groups, or a faster link.";
  if (stage == "gather") return "Try a larger batch, param_dtype, or the level os_g.";
  if (stage == "replicate") return "Try a faster link, or --replicas 0.";
  return "Try a larger batch.";
}

}  // namespace

Activity Activity::Between(const v1::InspectResponse& before, const v1::InspectResponse& after) {
  const double seconds =
      std::max(static_cast<double>(after.now_ns() - before.now_ns()) * 1e-9, 1e-9);
  const auto rate = [&](auto first, auto last) {
    return static_cast<double>(last - first) / seconds;
  };
  Activity activity{.steps = rate(before.steps(), after.steps()),
                    .samples = rate(before.samples(), after.samples()),
                    .tokens = rate(before.tokens(), after.tokens()),
                    .blocked = rate(before.blocked_seconds(), after.blocked_seconds())};
  for (int i = 0; i < std::min(before.stats().stages_size(), after.stats().stages_size()); ++i) {
    const v1::Stats::Stage& first = before.stats().stages(i);
    const v1::Stats::Stage& last = after.stats().stages(i);
    activity.peer_wait += rate(first.peer_wait_seconds(), last.peer_wait_seconds());
    activity.busy[last.name()] = rate(first.busy_seconds(), last.busy_seconds());
    activity.exposed[last.name()] = rate(first.exposed_seconds(), last.exposed_seconds());
  }
  return activity;
}

std::string Diagnose(const std::map<int, Activity>& members) {
  if (std::ranges::none_of(members, [](const auto& member) { return member.second.steps > 0; })) {
    return "no step has ended in this time. The job is starting, busy with something else, or "
           "its steps are longer than --interval.";
  }
  // The slowest member is the one that waits least for the others.
  const auto [slowest, fastest] = std::ranges::minmax_element(
      members, {}, [](const auto& member) { return member.second.peer_wait; });
  const double lag = fastest->second.peer_wait - slowest->second.peer_wait;
  std::map<std::string, double> exposed;
  for (const auto& [rank, activity] : members) {
    for (const auto& [stage, share] : activity.exposed) {
      // The trainer never waits for a checkpoint. Its other waits merely coincide with one.
      if (stage != "checkpoint") exposed[stage] += share / static_cast<double>(members.size());
    }
  }
  const auto worst = std::ranges::max_element(exposed, {}, [](const auto& e) { return e.second; });
  const double waited = worst == exposed.end() ? 0 : worst->second;
  if (lag >= kNotable && lag >= waited) {
    return absl::StrFormat(
        "limited by rank %d, for which others wait %.0f%% of the time. Look at its host and its "
        "share of the data.",
        slowest->first, 100 * lag);
  }
  const double shared_wait = std::min(slowest->second.peer_wait, slowest->second.blocked);
  if (shared_wait >= kNotable && shared_wait > waited) {
    return absl::StrFormat(
        "limited by uneven steps: every rank waits for some other %.0f%% of the time or more. Even "
        "out the batches, or look for other load on the hosts.",
        100 * shared_wait);
  }
  if (waited >= kNotable) {
    return absl::StrFormat("limited by %s, for which the trainers wait %.0f%% of the time. %s",
                           worst->first, 100 * waited, RemedyFor(worst->first));
  }
  return absl::StrFormat(
      "limited by the trainers' own work: compute and data. No stage blocks them for more than "
      "%.0f%% of the time.",
      std::ceil(100 * waited));
}

}  // namespace shardkeep
