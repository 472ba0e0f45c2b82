// What the coordinator tells Prometheus. docs/metrics.md describes the names.
#pragma once

#include <string>

#include "shardkeep/v1/coordinator.pb.h"

namespace shardkeep {

std::string MetricsText(const v1::GetStatusResponse& status, int64_t refused_calls);
// The live workers, in the form of Prometheus's HTTP service discovery.
std::string TargetsJson(const v1::GetStatusResponse& status);

}  // namespace shardkeep
