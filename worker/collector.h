#pragma once

#include <atomic>
#include <optional>

#include "common/peer_client.h"
#include "worker/device/cpu_stream.h"
#include "worker/surroundings.h"

namespace shardkeep {

// Carries out one trainer's small collectives, on a thread of its own. They need no model, and the
// coordinator only for addresses and for news of members that have ended.
class Collector {
 public:
  explicit Collector(const Surroundings& surroundings)
      : surroundings_(surroundings),
        replaying_(surroundings.membership.job_news().kept_model() != 0) {}
  ~Collector();

  void Serve(v1::Collect collect, Reply reply);

 private:
  using Outcome = absl::StatusOr<std::optional<v1::PoolResponse>>;  // Nothing means to try again.

  absl::StatusOr<v1::PoolResponse> Run(const v1::Collect& collect);
  Outcome Try(const std::string& key, const v1::Collect& collect, std::vector<int>& missing);
  std::optional<v1::PoolResponse> LookUp(const std::string& key);
  absl::Status CheckAwaited(const std::vector<int>& ranks) const;

  const Surroundings surroundings_;
  const bool replaying_;  // The others may be past this trainer's collectives.
  std::atomic<bool> abandoned_ = false;
  std::optional<v1::Job> job_;  // As last fetched.
  PeerClient peers_{surroundings_.options.credentials};
  CpuStream thread_;  // Destroyed first, which finishes its work.
};

}  // namespace shardkeep
