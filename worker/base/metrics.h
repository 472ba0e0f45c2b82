// A Telemetry in the forms in which it leaves the worker.
#pragma once

#include <string>

#include "shardkeep/v1/peer.pb.h"
#include "worker/base/telemetry.h"

namespace shardkeep {

// For Prometheus. docs/metrics.md describes the names.
std::string MetricsText(const Telemetry& telemetry, const std::string& job, int rank);

v1::Stats StatsOf(const Timeline& timeline);
v1::InspectResponse Inspect(const Telemetry& telemetry, const v1::InspectRequest& request);

}  // namespace shardkeep
