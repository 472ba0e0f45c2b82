#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/credentials.h"

namespace shardkeep {

struct CoordinatorOptions {
  Address listen;
  std::string state_path;
  absl::Duration lease;
  Credentials credentials{};
  std::optional<int> metrics_port = std::nullopt;  // On the host of `listen`. Zero takes any port.
};

// A coordinator that serves gRPC until it is destroyed.
class CoordinatorServer {
 public:
  static absl::StatusOr<std::unique_ptr<CoordinatorServer>> Start(
      const CoordinatorOptions& options);
  virtual ~CoordinatorServer() = default;

  virtual const Address& address() const = 0;
};

}  // namespace shardkeep
