#pragma once

#include <string>

#include "common/base/defaults.h"
#include "common/base/flags.h"
#include "common/net/credential_flags.h"
#include "worker/base/options.h"

namespace shardkeep {

// Reads a worker's options from its flags and environment variables.
class WorkerFlags {
 public:
  // Registers the flags. This object must outlive their parsing.
  explicit WorkerFlags(Flags& flags);

  absl::StatusOr<WorkerOptions> Options() const;

 private:
  WorkerOptions options_;
  // These are parsed into another type before they go into the options.
  std::string coordinator_ = kDefaultCoordinator;
  std::string delays_;
  CredentialFlags credentials_;
  double connect_timeout_ = absl::ToDoubleSeconds(options_.connect_timeout);
  double grace_ = kDefaultGraceSeconds;
  double timeout_ = kDefaultTimeoutSeconds;
};

}  // namespace shardkeep
