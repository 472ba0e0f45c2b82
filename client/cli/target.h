// Finds a running job and queries its workers, for the commands that inspect or change one.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/base/defaults.h"
#include "common/net/coordinator_client.h"
#include "common/net/credential_flags.h"
#include "shardkeep/v1/peer.pb.h"

namespace shardkeep {

struct TargetOptions {
  void AddTo(Flags& flags,
             const std::string& job_help = "The job; needed if the coordinator runs several");

  std::string coordinator = kDefaultCoordinator;
  std::string job;
  CredentialFlags credentials;
};

// One worker's answer to Inspect.
struct Reading {
  v1::InspectResponse response;
  int64_t local_ns = 0;  // Its `now_ns` on this host's clock, to within half a round trip.
};

// Names a member's state for the user, including whether it is joining or leaving the job.
std::string StateOf(const v1::Member& member);

// Says who is waited for and since when, or returns an empty string.
std::string DescribeWait(const v1::Job& job);
// Says why a kept model takes no steps, or returns an empty string.
std::string DescribePhase(const v1::Keeping& keeping);

class Target {
 public:
  static absl::StatusOr<Target> Connect(const TargetOptions& options);

  const CoordinatorClient& client() const { return *client_; }
  // Returns the status and the events of the job that was named, or of all jobs.
  absl::StatusOr<v1::GetStatusResponse> Status() const;
  // Returns the job that was named, or else the only running one. Later calls return the same job.
  absl::StatusOr<v1::Job> FindJob();
  // Queries all members that have a worker, and returns their answers by rank.
  std::map<int, absl::StatusOr<Reading>> Inspect(const v1::Job& job, absl::Duration trace) const;

 private:
  std::string job_;
  Credentials credentials_;
  std::unique_ptr<CoordinatorClient> client_;
};

}  // namespace shardkeep
