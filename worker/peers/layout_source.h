#pragma once

#include "worker/peers/peer_group.h"
#include "worker/state/shard_set.h"

namespace shardkeep {

// Reads one version of a kept model's state, each shard from a worker that holds it in a layout:
// this worker, the owner, or the owner's twin. Not thread-safe.
class LayoutSource {
 public:
  // `local` is what this worker holds in the layout, or null.
  LayoutSource(Plan plan, PeerGroup group, ShardVersion version, const ShardSet* local,
               PeerClient& peers, absl::Duration lease)
      : plan_(std::move(plan)),
        group_(std::move(group)),
        local_(local),
        peers_(peers),
        lease_(lease),
        version_(version) {}

  absl::Status ReadSlice(int member, const v1::Range& range, std::span<std::byte> host);
  // Gives `store` the histories and the progress that `member` has.
  absl::Status ReadMetadata(int member, ShardStore& store);

 private:
  Shard* LocalCopy(int member) const;
  template <typename Request>
  auto Ask(int member, Request request);

  const Plan plan_;
  const PeerGroup group_;
  const ShardSet* const local_;
  PeerClient& peers_;
  const absl::Duration lease_;
  const ShardVersion version_;
};

}  // namespace shardkeep
