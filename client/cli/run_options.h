// The command line of `shardkeep run`, and the commands that follow from it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/defaults.h"
#include "common/base/flags.h"
#include "common/net/credential_flags.h"
#include "shardkeep/v1/job.pb.h"

namespace shardkeep {

struct RunOptions {
  void AddTo(Flags& flags);
  // Checks the options before anything is started.
  absl::Status Check() const;
  // The trainer's program, as a path, and its arguments.
  absl::StatusOr<std::vector<std::string>> TrainerWords() const;
  // Identifies the script and its arguments, alike on every host.
  v1::CommandDigest DigestCommand() const;

  int members = 1;  // On this node.
  int nodes = 1;
  int node_rank = -1;  // Negative for the next that is free.
  std::string job;
  std::string run_id;
  bool join = false;
  std::string coordinator;
  std::string device = "cpu";
  std::string transport = "auto";
  std::string mode = "auto";
  FaultPolicy faults;
  int spares = 0;
  double lease = kDefaultLeaseSeconds;
  double timeout = kDefaultTimeoutSeconds;
  double grace = kDefaultGraceSeconds;
  double connect_timeout = 10;
  int metrics_port = 0;
  int peer_port = 0;
  std::string log_format = "text";
  CredentialFlags credentials;
  std::vector<std::string> command;
};

}  // namespace shardkeep
