// Exports a worker's measurements to Prometheus, to its trainer and to the command line.
#pragma once

#include <string>

#include "shardkeep/v1/peer.pb.h"
#include "worker/base/telemetry.h"

namespace shardkeep {

// Returns the page /metrics. docs/metrics.md describes the names.
std::string MetricsText(const Telemetry& telemetry, const std::string& job, int rank);

v1::Stats StatsOf(const Timeline& timeline);
v1::InspectResponse Inspect(const Telemetry& telemetry, const v1::InspectRequest& request);

}  // namespace shardkeep
