// How the commands that look at a running job find it.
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
  int64_t local_ns = 0;  // What its `now_ns` was on this host's clock, within half a round trip.
};

class Target {
 public:
  static absl::StatusOr<Target> Connect(const TargetOptions& options);

  const CoordinatorClient& client() const { return *client_; }
  // With events; of the job that was named, or of all.
  absl::StatusOr<v1::GetStatusResponse> Status() const;
  // The job that was named, or else the only one that is running, which it stays with from then on.
  absl::StatusOr<v1::Job> FindJob();
  // By rank, of all members that have a worker.
  std::map<int, absl::StatusOr<Reading>> Inspect(const v1::Job& job, absl::Duration trace) const;

 private:
  std::string job_;
  Credentials credentials_;
  std::unique_ptr<CoordinatorClient> client_;
};

}  // namespace shardkeep
