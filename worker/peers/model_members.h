#pragma once

#include <vector>

#include "common/sharding/catalog.h"
#include "common/sharding/division.h"
#include "worker/peers/negotiation.h"
#include "worker/peers/peer_group.h"

namespace shardkeep {

// One member's view of who takes part in a generation of a model, and of each part's tensors. A
// "part" is the members that have the same tensors, such as those of one pipeline stage.
class ModelMembers {
 public:
  // All members call this together. The parts of a model send each other their lists of tensors.
  static absl::StatusOr<ModelMembers> Exchange(Negotiation& negotiation);

  const PeerGroup& everyone() const { return everyone_; }
  // The members that have the same tensors as this one, and those that it shards them with.
  PeerGroup part() const { return everyone_.Only(division_.PartOf(everyone_.self)); }
  PeerGroup shard_group() const { return everyone_.Only(division_.ShardGroupOf(everyone_.self)); }
  // How many members run on this one's host, itself included.
  int on_this_host() const { return on_this_host_; }

  const Division& division() const { return division_; }
  const v1::Cell& cell() const { return division_.cell(everyone_.self); }
  // Whether this is the first member of its part.
  bool leads_part() const { return division_.leaders()[cell().part()] == everyone_.self; }

  const Catalog& catalog() const { return catalog_; }
  // The catalog's entry for each tensor of this member's part.
  const std::vector<Catalog::Entry>& entries() const { return catalog_.entries[cell().part()]; }

 private:
  explicit ModelMembers(const Negotiation& negotiation);

  Division division_;
  PeerGroup everyone_;
  int on_this_host_;
  Catalog catalog_;
};

}  // namespace shardkeep
