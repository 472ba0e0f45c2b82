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

// Runs one trainer's all-gathers of small values, on a thread of its own. They need no model, and
// need the coordinator only to find addresses and to learn of members that have ended.
class SmallCollectiveClient {
 public:
  // `own_server` is this worker's server, in which results are logged for a restarted trainer.
  SmallCollectiveClient(const WorkerOptions& options, const Membership& membership,
                        SmallCollectiveServer& own_server)
      : options_(options),
        membership_(membership),
        own_server_(own_server),
        replaying_(membership.job_view().kept_model() != 0) {}
  ~SmallCollectiveClient();

  // Call it before Serve. By default the trainer counts as started in the job's present epoch.
  void set_restart_epoch(uint64_t epoch) { epoch_ = epoch; }
  void Serve(v1::Collect collect, Reply reply);

 private:
  // An empty value means that the caller should try again.
  using Outcome = absl::StatusOr<std::optional<v1::AllGatherResponse>>;

  absl::StatusOr<v1::AllGatherResponse> Run(const v1::Collect& collect);
  Outcome Try(const v1::Collect& collect, std::vector<int>& missing);
  Outcome LookUp(uint64_t number);
  std::string KeyOf(const v1::Collect& collect);
  absl::Status CheckAwaited(const std::vector<int>& ranks) const;

  const WorkerOptions& options_;
  const Membership& membership_;
  SmallCollectiveServer& own_server_;
  const bool replaying_;  // The others may have finished this trainer's collectives already.
  std::atomic<bool> abandoned_ = false;
  std::optional<v1::Job> job_;     // The coordinator's record, as last fetched.
  std::optional<uint64_t> epoch_;  // The restart epoch in which the trainer was started.
  PeerClient peers_{options_.credentials};
  CpuStream thread_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
