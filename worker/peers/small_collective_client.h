#pragma once

#include <atomic>
#include <optional>

#include "common/device/cpu_stream.h"
#include "common/net/peer_client.h"
#include "worker/base/options.h"
#include "worker/base/reply.h"
#include "worker/peers/membership.h"
#include "worker/peers/small_collective_server.h"

namespace shardkeep {

// Carries out one trainer's small collectives, on a thread of its own. They need no model, and the
// coordinator only for addresses and for news of members that have ended.
class SmallCollectiveClient {
 public:
  // `own_server` is this worker's, which logs the results.
  SmallCollectiveClient(const WorkerOptions& options, const Membership& membership,
                        SmallCollectiveServer& own_server)
      : options_(options),
        membership_(membership),
        own_server_(own_server),
        replaying_(membership.job_view().kept_model() != 0) {}
  ~SmallCollectiveClient();

  void Serve(v1::Collect collect, Reply reply);

 private:
  using Outcome =
      absl::StatusOr<std::optional<v1::AllGatherResponse>>;  // Nothing means to try again.

  absl::StatusOr<v1::AllGatherResponse> Run(const v1::Collect& collect);
  Outcome Try(const std::string& key, const v1::Collect& collect, std::vector<int>& missing);
  std::optional<v1::AllGatherResponse> LookUp(const std::string& key);
  absl::Status CheckAwaited(const std::vector<int>& ranks) const;

  const WorkerOptions& options_;
  const Membership& membership_;
  SmallCollectiveServer& own_server_;
  const bool replaying_;  // The others may be past this trainer's collectives.
  std::atomic<bool> abandoned_ = false;
  std::optional<v1::Job> job_;  // As last fetched.
  PeerClient peers_{options_.credentials};
  CpuStream thread_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
