#pragma once

#include <set>
#include <vector>

#include "common/sharding/mesh.h"

namespace shardkeep {

// The moves that take a tensor from one distribution to another. Every rank derives the same plan.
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
  // The ranks that add their deliveries up. The deliveries to any other rank do not overlap.
  std::set<int> adders;
  // These moves follow the deliveries, and pass the sums on between the target's replicas.
  std::vector<Move> relays;
};

}  // namespace shardkeep
