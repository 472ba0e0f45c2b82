#include "server/metrics.h"

#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "common/net/address.h"
#include "common/net/metric_families.h"
#include "common/sharding/layout.h"
#include "common/sharding/wire.h"

namespace shardkeep {
namespace {

using Type = MetricFamilies::Type;

// In a job that should have twins, counts the shards that the loss of one domain would destroy.
std::optional<int> UnprotectedShards(const v1::Job& job) {
  const v1::Layout& layout = job.keeping().layout();
  if (!TwinOf(layout, 0) && job.keeping().policy().replicas() == 0) return std::nullopt;
  const auto domain = [&](std::optional<int> place) -> std::optional<std::string> {
    if (!place) return std::nullopt;
    const v1::Layout::Holder& holder = layout.holders(*place);
    if (!Holds(job, holder)) return std::nullopt;
    return job.members(holder.rank()).worker().failure_domain();
  };
  std::set<std::string> domains;
  std::set<uint64_t> launchers;
  for (const v1::Member& member : job.members()) {
    domains.insert(member.worker().failure_domain());
    if (HasWorker(member)) launchers.insert(member.launcher());
  }
  domains.erase("");
  // A job that one launcher runs on one host is not meant to outlive that host.
  const bool should_be_spread = domains.size() > 1 || launchers.size() > 1;
  int count = 0;
  for (int place = 0; place < layout.holders_size(); ++place) {
    const auto own = domain(place);
    const auto twins = domain(TwinOf(layout, place));
    count += !own || !twins || (own == twins && should_be_spread) ? 1 : 0;
  }
  return count;
}

void AddTroubles(const std::vector<const v1::Job*>& jobs, MetricFamilies& out) {
  using Keeping = v1::Keeping;
  out.Begin("job_recovering", Type::Gauge, "1 while a job recovers or changes its size.");
  for (const v1::Job* job : jobs) {
    const Keeping::Phase phase = job->keeping().phase();
    out.Add(phase == Keeping::PHASE_SETTLING || phase == Keeping::PHASE_MOVING,
            {{"job_name", job->name()}});
  }
  out.Begin("job_stopping", Type::Gauge, "1 while a job that ends early saves its state.");
  for (const v1::Job* job : jobs) {
    out.Add(job->keeping().phase() == Keeping::PHASE_STOPPING, {{"job_name", job->name()}});
  }
  out.Begin("job_awaited_seconds", Type::Gauge,
            "The longest that the others have now been waiting for one rank, which may hang.");
  for (const v1::Job* job : jobs) {
    int64_t longest = 0;
    for (const v1::Member& member : job->members()) {
      longest = std::max(longest, member.progress().awaited_ms());
    }
    out.Add(static_cast<double>(longest) * 1e-3, {{"job_name", job->name()}});
  }
}

}  // namespace

std::string MetricsText(const v1::GetStatusResponse& status, int64_t refused_calls) {
  std::vector<const v1::Job*> jobs;
  for (const v1::Job& job : status.jobs()) {
    if (std::ranges::any_of(job.members(), IsHeard)) jobs.push_back(&job);
  }
  MetricFamilies out;
  out.Begin("coordinator_info", Type::Gauge, "Always 1, with the label `version`.");
  out.Add(1, {{"version", status.version()}});
  out.Begin("coordinator_jobs", Type::Gauge, "Jobs that have a worker.");
  out.Add(jobs.size());
  out.Begin("coordinator_refused_calls_total", Type::Counter,
            "Calls refused for their credential.");
  out.Add(refused_calls);
  out.Begin("job_members", Type::Gauge, "A job's members, by `state`.");
  for (const v1::Job* job : jobs) {
    std::map<std::string, int> counts;
    for (const v1::Member& member : job->members()) {
      if (member.roster_state() == v1::ROSTER_STATE_REMOVED) continue;
      ++counts[NameOf(member.silent() ? v1::MEMBER_STATE_LOST : member.state())];
    }
    for (const auto& [state, count] : counts) {
      out.Add(count, {{"job_name", job->name()}, {"state", state}});
    }
  }
  AddTroubles(jobs, out);
  out.Begin("job_failed", Type::Gauge, "1 if a job under steps() has stopped short of its end.");
  for (const v1::Job& job : status.jobs()) {
    const v1::JobFailure& job_failure = job.job_failure();
    out.Add(job_failure.has_error() && !job_failure.falls_back(), {{"job_name", job.name()}});
  }
  out.Begin("job_unprotected_shards", Type::Gauge,
            "Shards without a live twin in another failure domain. It is absent for a "
            "job that keeps no twins.");
  for (const v1::Job* job : jobs) {
    if (const auto count = UnprotectedShards(*job)) out.Add(*count, {{"job_name", job->name()}});
  }
  return out.Text();
}

std::string TargetsJson(const v1::GetStatusResponse& status) {
  using Json = nlohmann::json;
  Json groups = Json::array();
  for (const v1::Job& job : status.jobs()) {
    for (const v1::Member& member : job.members()) {
      const auto address = Address::Parse(member.worker().metrics_address());
      if (!IsHeard(member) || !address.ok()) continue;
      groups.push_back({{"targets", Json::array({address->ToString()})},
                        {"labels",
                         {{"__meta_shardkeep_job", job.name()},
                          {"__meta_shardkeep_rank", absl::StrCat(member.rank())},
                          {"__meta_shardkeep_host", member.worker().hostname()}}}});
    }
  }
  return groups.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardkeep
