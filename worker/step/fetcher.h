#pragma once

#include <atomic>

#include "common/device/cpu_stream.h"
#include "worker/base/reply.h"
#include "worker/collectives/neighbours.h"
#include "worker/peers/peer_reader.h"
#include "worker/state/shard.h"

namespace shardkeep {

// Serves a trainer's reads of weights and optimizer state, on a thread of its own. It issues no
// collective, so it needs no other trainer, and goes on after the group has failed. Thread-safe.
class Fetcher {
 public:
  static absl::StatusOr<std::unique_ptr<Fetcher>> Create(const WorkerOptions& options,
                                                         Timeline& timeline, absl::Duration lease,
                                                         Shard& shard, PeerGroup group,
                                                         PeerArenas arenas);
  ~Fetcher() { Abandon(); }

  // Queues a request, which must be a Fetch or a Read.
  void Serve(v1::TrainerMessage request, Reply reply);
  // Finishes all queued requests. Call it before this member votes or changes its slices.
  void Pause();
  void StopRetrying() { peer_reader_.StopRetrying(); }
  // Whether it has mapped all members' shards, and so needs no network.
  bool reaches_all() const { return std::ranges::count(arenas_, nullptr) <= 1; }
  // Drops all requests, present and future, since the trainer has gone.
  void Abandon();

 private:
  Fetcher(const WorkerOptions& options, Timeline& timeline, absl::Duration lease, Shard& shard,
          PeerGroup group, PeerArenas arenas);

  absl::Status Fetch(const v1::Fetch& fetch);
  absl::Status FetchSlice(const v1::Fetch& fetch, int member);
  absl::StatusOr<v1::Values> Read(const v1::Read& read);

  const WorkerOptions& options_;
  Timeline& timeline_;
  const ShardStore& store_;
  VersionedReader& reader_;
  PeerReader peer_reader_;
  const PeerArenas arenas_;
  const std::unique_ptr<Stream> stream_;
  std::optional<HostBridge> bridge_;
  std::atomic<bool> abandoned_ = false;
  CpuStream thread_;  // Destroyed first, which finishes its work.
};

absl::Status CheckFetch(const Plan& plan, const v1::Fetch& fetch);

}  // namespace shardkeep
