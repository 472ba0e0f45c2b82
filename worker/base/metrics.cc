#include "worker/base/metrics.h"

#include "common/base/clock.h"
#include "common/net/metric_families.h"
#include "common/version.h"

namespace shardkeep {
namespace {

using prometheus::MetricType;

constexpr std::array<const char*, kOutcomes> kOutcomeNames = {"committed", "skipped", "refused",
                                                              "aborted"};

double Seconds(int64_t ns) { return static_cast<double>(ns) * 1e-9; }

void AddStages(const Timeline& timeline, MetricFamilies& out) {
  const auto label = [](Stage stage) {
    return MetricFamilies::Labels{{"stage", std::string(NameOf(stage))}};
  };
  PerStage<Timeline::Totals> totals;
  for (const Stage stage : kStages) totals[stage] = timeline.Read(stage);
  const auto counter = [&](const char* name, const char* help, int64_t Timeline::Totals::*field,
                           double unit) {
    out.Begin(name, MetricType::Counter, help);
    for (const Stage stage : kStages) {
      out.Add(static_cast<double>(totals[stage].*field) * unit, label(stage));
    }
  };
  counter("stage_busy_seconds_total", "Time that the worker spent in each `stage`.",
          &Timeline::Totals::busy_ns, 1e-9);
  counter("stage_exposed_seconds_total", "The part of busy time in which the trainer was blocked.",
          &Timeline::Totals::exposed_ns, 1e-9);
  counter("stage_peer_wait_seconds_total", "Time spent waiting for a slower rank; not busy time.",
          &Timeline::Totals::peer_wait_ns, 1e-9);
  counter("stage_bytes_total", "The size of the buckets, slices or ballots that the stage handled.",
          &Timeline::Totals::bytes, 1);
  out.Begin("stage_overlap_ratio", MetricType::Gauge,
            "1 - exposed / busy over the last 20 steps. It is absent for an idle stage.");
  for (const Stage stage : kStages) {
    if (const auto ratio = timeline.OverlapRatio(stage)) out.Add(*ratio, label(stage));
  }
}

void AddSteps(const Telemetry& telemetry, MetricFamilies& out) {
  out.Begin("steps_total", MetricType::Counter,
            "Steps by `outcome`: `committed`, `skipped` as not finite, `refused` by the "
            "vote, or `aborted` by a fault.");
  for (int i = 0; i < kOutcomes; ++i) {
    out.Add(telemetry.steps[i].load(), {{"outcome", kOutcomeNames[i]}});
  }
  out.Begin("step_duration_seconds", MetricType::Histogram,
            "A histogram of the time from one step to the next.");
  out.Add(0).histogram = telemetry.step_seconds.Collect().histogram;
  const int64_t began_ns = telemetry.checkpoint_began_ns;
  out.Begin("checkpoint_writing_seconds", MetricType::Gauge,
            "How long the checkpoint under way has taken so far, or 0 if none is.");
  out.Add(began_ns == 0 ? 0 : Seconds(NowNs() - began_ns));
  out.Begin("checkpoint_timestamp_seconds", MetricType::Gauge,
            "When the last checkpoint was completed.");
  if (telemetry.checkpoint_unix_seconds != 0) out.Add(telemetry.checkpoint_unix_seconds.load());
  out.Begin("checkpoint_step", MetricType::Gauge, "The step of the last checkpoint written.");
  out.Add(telemetry.checkpoint_step.load());
  out.Begin("checkpoint_failures_total", MetricType::Counter, "Checkpoints that were not written.");
  out.Add(telemetry.checkpoint_failures.load());

  out.Begin("samples_total", MetricType::Counter, "Samples that the trainer has recorded.");
  out.Add(telemetry.samples.load());
  out.Begin("tokens_total", MetricType::Counter, "Tokens that the trainer has recorded.");
  out.Add(telemetry.tokens.load());
  out.Begin("loss", MetricType::Gauge, "The loss that the trainer last recorded.");
  out.Add(telemetry.loss.load());
}

void AddFaults(const Telemetry& telemetry, MetricFamilies& out) {
  const int64_t now_ns = NowNs();
  out.Begin("recoveries_total", MetricType::Counter, "Recoveries from faults and resizes.");
  out.Add(telemetry.recoveries.load());
  out.Begin("recovery_seconds_total", MetricType::Counter,
            "Time lost to recoveries, including one that is under way.");
  out.Add(Seconds(telemetry.lost_time.total_ns(now_ns)));
  out.Begin("stall_seconds", MetricType::Gauge,
            "How long the trainer has now been waiting for other ranks, outside a recovery.");
  const int64_t waiting_ms = telemetry.progress().waiting_ms();
  out.Add(telemetry.lost_time.recovering() ? 0 : static_cast<double>(waiting_ms) * 1e-3);
  out.Begin("uptime_seconds_total", MetricType::Counter, "Time since the worker started.");
  out.Add(Seconds(now_ns - telemetry.start_ns));
  out.Begin("coordinator_silence_seconds", MetricType::Gauge,
            "Time since the coordinator last answered this worker.");
  out.Add(Seconds(now_ns - telemetry.coordinator_heard_ns));
  out.Begin("trainer_starts_total", MetricType::Counter,
            "Trainers that have attached, by their `start`: `cold`, or from a `spare`.");
  out.Add(telemetry.cold_starts.load(), {{"start", "cold"}});
  out.Add(telemetry.spare_starts.load(), {{"start", "spare"}});
}

void AddFeed(const Telemetry& telemetry, MetricFamilies& out) {
  out.Begin("readers", MetricType::Gauge, "Subscribers that the worker serves.");
  out.Add(telemetry.feed.readers.load());
  out.Begin("reader_pulls_total", MetricType::Counter, "Pulls that subscribers have ended.");
  out.Add(telemetry.feed.pulls.load());
  out.Begin("reader_sent_bytes_total", MetricType::Counter,
            "Bytes of weights sent to subscribers.");
  out.Add(telemetry.feed.sent_bytes.load());
  out.Begin("readers_dropped_total", MetricType::Counter, "Subscribers dropped as slow or silent.");
  out.Add(telemetry.feed.dropped.load());
  out.Begin("reader_memory_bytes", MetricType::Gauge,
            "The host's memory that is held for subscribers.");
  out.Add(telemetry.feed.memory_bytes.load());
}

}  // namespace

std::string MetricsText(const Telemetry& telemetry, const std::string& job, int rank) {
  MetricFamilies::Labels common;
  if (const int stage = telemetry.pipeline_stage; stage >= 0) {
    common.push_back({"pipeline_stage", absl::StrCat(stage)});
  }
  MetricFamilies out(std::move(common));
  // Prometheus keeps the label `job` for its own use.
  out.Begin("worker_info", MetricType::Gauge,
            "Always 1. Join on it for the labels `job_name`, `rank` and `version`.");
  out.Add(1, {{"job_name", job}, {"rank", absl::StrCat(rank)}, {"version", kVersion}});
  AddStages(telemetry.timeline, out);
  AddSteps(telemetry, out);
  AddFaults(telemetry, out);
  AddFeed(telemetry, out);
  out.Begin("memory_bytes", MetricType::Gauge,
            "Memory that the worker holds, by `kind`: `parameters`, `gradient_buffers`, "
            "`gradient_shard`, `master_weights`, `optimizer_state`, `twin` or `restore_point`.");
  for (int i = 0; i < kMemoryKinds; ++i) {
    out.Add(telemetry.memory[i].load(), {{"kind", kMemoryNames[i]}});
  }
  return out.Text();
}

v1::Stats StatsOf(const Timeline& timeline) {
  v1::Stats stats;
  for (const Stage stage : kStages) {
    const Timeline::Totals totals = timeline.Read(stage);
    v1::Stats::Stage& out = *stats.add_stages();
    out.set_name(std::string(NameOf(stage)));
    out.set_busy_seconds(Seconds(totals.busy_ns));
    out.set_exposed_seconds(Seconds(totals.exposed_ns));
    out.set_peer_wait_seconds(Seconds(totals.peer_wait_ns));
    out.set_bytes(totals.bytes);
  }
  return stats;
}

v1::InspectResponse Inspect(const Telemetry& telemetry, const v1::InspectRequest& request) {
  v1::InspectResponse response;
  response.set_now_ns(NowNs());
  *response.mutable_stats() = StatsOf(telemetry.timeline);
  response.set_blocked_seconds(Seconds(telemetry.timeline.blocked_ns()));
  response.set_steps(telemetry.steps[kCommitted] + telemetry.steps[kSkipped]);
  response.set_samples(telemetry.samples);
  response.set_tokens(telemetry.tokens);
  response.set_loss(telemetry.loss);
  response.set_memory_bytes(telemetry.memory_total());
  if (request.trace_ns() <= 0) return response;
  for (const Timeline::Entry& entry :
       telemetry.timeline.Since(response.now_ns() - request.trace_ns())) {
    v1::InspectResponse::Span& span = *response.add_spans();
    span.set_name(std::string(entry.name));
    span.set_start_ns(entry.span.start_ns);
    span.set_end_ns(entry.span.end_ns);
    span.set_peer_wait_ns(entry.span.peer_wait_ns);
    span.set_bytes(entry.bytes);
  }
  return response;
}

}  // namespace shardkeep
