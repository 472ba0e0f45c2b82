#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cli/child.h"
#include "client/cli/run_options.h"
#include "client/cli/spares.h"
#include "client/cli/supervisor.h"
#include "common/net/coordinator_client.h"
#include "common/net/peer_client.h"
#include "common/sharding/layout.h"

namespace shardkeep {

// The options for a call that is repeated anyway, and so should not wait long.
inline CallOptions ShortCall() { return {.timeout = absl::Seconds(1), .await_coordinator = false}; }

// Holds the settings of one `shardkeep run`, and starts each kind of process with them.
struct Launching {
  absl::StatusOr<Child> StartCoordinator(const std::string& address) const;
  // `local` is the member's place on this node.
  absl::StatusOr<Child> StartWorker(int rank, int local) const;
  absl::StatusOr<Child> StartTrainer(int rank, int local, const v1::Job& job) const;
  // The variables that both a worker and its trainer get, since the worker may be embedded.
  std::map<std::string, std::string> MemberVariables() const;
  // The extra time that a worker gets to register. An embedded one starts with its trainer.
  int64_t start_allowance_ms() const {
    return embedded ? static_cast<int64_t>(options.timeout * 1000) : 0;
  }
  // Asks for these members to leave, if the job can spare them.
  bool Drain(const std::vector<int>& ranks) const;

  RunOptions options;
  std::vector<std::string> trainer_words;
  Supervisor& supervisor;
  uint64_t id;
  Credentials credentials{};  // The user's. Members get only their job's token.
  bool embedded = false;
  std::unique_ptr<CoordinatorClient> client = nullptr;
  std::unique_ptr<PeerClient> workers = nullptr;
  std::unique_ptr<Spares> spares = std::make_unique<Spares>(options.spares, options.members);
};

}  // namespace shardkeep
