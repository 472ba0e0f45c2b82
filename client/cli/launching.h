#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/cli/child.h"
#include "client/cli/run_options.h"
#include "client/cli/say.h"
#include "client/cli/supervisor.h"
#include "common/net/coordinator_client.h"

namespace shardkeep {

// For calls that are made again and again.
inline CallOptions Briefly() { return {.timeout = absl::Seconds(1), .await_coordinator = false}; }

// Whether members that end may be started again.
inline bool Recovers(const v1::Job& job) {
  return job.has_keeping() || job.job_failure().falls_back();
}

// What one `shardkeep run` has been given, and how it starts each process.
struct Launching {
  absl::StatusOr<Child> StartCoordinator(const std::string& address) const;
  // `local` is the member's place on this node.
  absl::StatusOr<Child> StartWorker(int rank, int local) const;
  absl::StatusOr<Child> StartTrainer(int rank, int local, const v1::Job& job) const;
  // For a worker and its trainer, in which it may be embedded.
  std::map<std::string, std::string> MemberVariables() const;
  // An embedded worker starts only when its trainer gets that far.
  int64_t start_allowance_ms() const {
    return embedded ? static_cast<int64_t>(options.timeout * 1000) : 0;
  }
  // Asks for these members to leave, if the job can spare them.
  bool Drain(const std::vector<int>& ranks) const;

  RunOptions options;
  std::vector<std::string> trainer_words;
  Supervisor& supervisor;
  uint64_t id;
  Credentials credentials{};  // As given. Members get only their job's.
  bool embedded = false;
  std::unique_ptr<CoordinatorClient> client = nullptr;
};

}  // namespace shardkeep
