#pragma once

#include <string>

#include "absl/time/time.h"
#include "common/address.h"
#include "worker/stage.h"

namespace shardkeep {

// main.cc describes each of these as a flag.
struct WorkerOptions {
  Address coordinator;
  std::string job;
  int rank = 0;
  int world_size = 1;
  std::string socket_path;
  std::string host;  // Empty for the address that faces the coordinator.
  int peer_port = 0;
  int metrics_port = 0;
  std::string device = "cpu";
  std::string transport = "auto";
  std::string failure_domain;  // Empty for the host's name.
  int64_t memory_limit = 0;
  absl::Duration connect_timeout = absl::Seconds(30);
  absl::Duration timeout = absl::Minutes(30);
  Delays delays{};
};

}  // namespace shardkeep
