#pragma once

#include <set>
#include <vector>

#include "common/sharding/mesh.h"

namespace shardkeep {

// What takes a tensor from one distribution to another. It is pure, so every rank derives the same.
//
// A rank gets nothing that it holds already, and each other element once. Where replicas need a
// sum, each adds up a share of it and passes that on, so all of them have the same bits.
struct TransferPlan {
  struct Move {
    int from;  // Ranks in the job, which may be the same.
    int to;
    Box box;
  };

  // Both distributions must be valid for the shape.
  static TransferPlan Make(const std::vector<int64_t>& shape, const Distribution& source,
                           const Distribution& target);

  // From the source's pieces into the target's. What no move reaches is zero.
  std::vector<Move> deliveries;
  // The ranks that add their deliveries up. Those of any other do not overlap.
  std::set<int> adders;
  // Afterwards, between the target's pieces.
  std::vector<Move> relays;
};

}  // namespace shardkeep
