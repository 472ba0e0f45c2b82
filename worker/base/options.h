#pragma once

#include <string>

#include "absl/time/time.h"
#include "common/base/defaults.h"
#include "common/device/handoff.h"
#include "common/net/address.h"
#include "common/net/credentials.h"
#include "worker/base/stage.h"

namespace shardkeep {

class NcclApi;

// The device and libraries that a worker runs on. The worker opens any that it needs and lacks.
struct Backend {
  std::shared_ptr<Device> device;
  std::shared_ptr<NcclApi> nccl;
  std::shared_ptr<Handoff> handoff;  // Set if the trainer is in the same process.
};

// A worker's settings. The help texts in flags.cc describe them.
struct WorkerOptions {
  Address coordinator;
  std::string job;
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  std::string socket_path;
  std::string host;       // Empty for the address that faces the coordinator.
  std::string gloo_host;  // Gloo's links use this address. Worker::Start chooses it.
  int peer_port = 0;
  int metrics_port = 0;
  std::string device = "cpu";
  std::string transport = "auto";
  bool share_gpu = false;
  std::string failure_domain;  // Empty for the host's name.
  int64_t memory_limit = 0;
  absl::Duration connect_timeout = absl::Seconds(30);
  absl::Duration timeout = absl::Minutes(30);
  absl::Duration grace = absl::Seconds(kDefaultGraceSeconds);
  Delays delays{};
  Backend backend;
  FaultPolicy faults{};
  Credentials credentials{};
};

}  // namespace shardkeep
