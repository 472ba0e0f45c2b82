#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "worker/telemetry.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace shardkeep {

// Serves a Telemetry at /metrics until it is destroyed. docs/metrics.md describes the names.
class MetricsServer {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const Address& address,
                                                              const Telemetry& telemetry,
                                                              const std::string& job, int rank);
  ~MetricsServer();

  const Address& address() const { return address_; }

 private:
  MetricsServer();

  Address address_;
  std::shared_ptr<prometheus::Collectable> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace shardkeep
