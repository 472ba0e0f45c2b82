#include "worker/metrics_server.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <thread>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/version.h"

namespace shardkeep {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

constexpr std::array<const char*, kOutcomes> kOutcomeNames = {"committed", "skipped", "refused",
                                                              "aborted"};
constexpr std::array<const char*, kMemoryKinds> kMemoryNames = {
    "parameters",     "gradient_buffers", "gradient_shard",
    "master_weights", "optimizer_state",  "twin"};

class Families {
 public:
  // Later samples belong to this family.
  void Begin(const char* name, MetricType type, const char* help) {
    families_.push_back({absl::StrCat("shardkeep_", name), help, type, {}});
  }
  template <typename Number>
  ClientMetric& Add(Number value, std::vector<ClientMetric::Label> labels = {}) {
    ClientMetric& sample = families_.back().metric.emplace_back();
    sample.label = std::move(labels);
    sample.counter.value = sample.gauge.value = static_cast<double>(value);
    return sample;
  }
  std::vector<MetricFamily> Take() { return std::move(families_); }

 private:
  std::vector<MetricFamily> families_;
};

void AddStages(const Timeline& timeline, Families& out) {
  const auto label = [](Stage stage) {
    return std::vector<ClientMetric::Label>{{"stage", std::string(NameOf(stage))}};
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
  counter("stage_busy_seconds_total", "Time that the worker spent in the stage.",
          &Timeline::Totals::busy_ns, 1e-9);
  counter("stage_exposed_seconds_total", "The part of busy time in which the trainer was blocked.",
          &Timeline::Totals::exposed_ns, 1e-9);
  counter("stage_peer_wait_seconds_total", "Time spent waiting for a slower rank; not busy time.",
          &Timeline::Totals::peer_wait_ns, 1e-9);
  counter("stage_bytes_total", "Bytes that the stage handled.", &Timeline::Totals::bytes, 1);
  out.Begin("stage_overlap_ratio", MetricType::Gauge, "1 - exposed / busy over recent steps.");
  for (const Stage stage : kStages) {
    if (const auto ratio = timeline.OverlapRatio(stage)) out.Add(*ratio, label(stage));
  }
}

void AddSteps(const Telemetry& telemetry, Families& out) {
  out.Begin("steps_total", MetricType::Counter, "Optimizer steps, by outcome.");
  for (int i = 0; i < kOutcomes; ++i) {
    out.Add(telemetry.steps[i].load(), {{"outcome", kOutcomeNames[i]}});
  }
  out.Begin("step_duration_seconds", MetricType::Histogram, "Time from one step to the next.");
  ClientMetric::Histogram& histogram = out.Add(0).histogram;
  for (size_t bin = 0; bin < Telemetry::kStepBounds.size(); ++bin) {
    histogram.sample_count += telemetry.step_bins[bin];
    histogram.bucket.push_back({histogram.sample_count, Telemetry::kStepBounds[bin]});
  }
  histogram.sample_sum = telemetry.step_seconds;

  out.Begin("recoveries_total", MetricType::Counter, "Faults and changes of members outlived.");
  out.Add(telemetry.recoveries.load());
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

class Exporter final : public prometheus::Collectable {
 public:
  Exporter(const Telemetry& telemetry, std::string job, int rank)
      : telemetry_(telemetry), job_(std::move(job)), rank_(rank) {}

  std::vector<MetricFamily> Collect() const override {
    Families out;
    // Prometheus keeps the label `job` for its own use.
    out.Begin("worker_info", MetricType::Gauge, "Who this worker is; always 1.");
    out.Add(1, {{"job_name", job_}, {"rank", absl::StrCat(rank_)}, {"version", kVersion}});
    AddStages(telemetry_.timeline, out);
    AddSteps(telemetry_, out);
    out.Begin("memory_bytes", MetricType::Gauge, "Memory that the worker holds, by kind.");
    for (int i = 0; i < kMemoryKinds; ++i) {
      out.Add(telemetry_.memory[i].load(), {{"kind", kMemoryNames[i]}});
    }
    return out.Take();
  }

 private:
  const Telemetry& telemetry_;
  const std::string job_;
  const int rank_;
};

}  // namespace

MetricsServer::MetricsServer() = default;

MetricsServer::~MetricsServer() {
  if (!exposer_) return;
  // The HTTP server looks for a request to stop only every two seconds, or when a client calls.
  const std::jthread knocker([this](const std::stop_token& stopped) {
    for (; !stopped.stop_requested(); absl::SleepFor(absl::Milliseconds(5))) Knock(address_);
  });
  exposer_ = nullptr;
}

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const Address& address,
                                                                    const Telemetry& telemetry,
                                                                    const std::string& job,
                                                                    int rank) {
  SK_RETURN_IF_ERROR(ProbePort(address).status());
  std::unique_ptr<MetricsServer> server(new MetricsServer());
  try {
    server->exposer_ = std::make_unique<prometheus::Exposer>(address.ToString());
  } catch (const std::exception& error) {
    return Unavailable("cannot serve metrics on ", address.ToString(), ": ", error.what());
  }
  server->address_ = {address.host, server->exposer_->GetListeningPorts().front()};
  server->collector_ = std::make_shared<Exporter>(telemetry, job, rank);
  server->exposer_->RegisterCollectable(server->collector_);
  return server;
}

}  // namespace shardkeep
