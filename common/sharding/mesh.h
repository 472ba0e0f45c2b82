// How a tensor is spread over ranks.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/sharding/box.h"

namespace shardkeep {

// What one axis of a mesh does to a tensor.
struct Spread {
  enum class Kind {
    kReplicate,  // The ranks along it hold the same.
    kShard,      // Each holds a piece of the tensor's `axis`, cut as by Box::Cut.
    kPartial,    // What they hold adds up to it.
  };

  static Spread Replicate() { return {Kind::kReplicate}; }
  static Spread Shard(int axis) { return {Kind::kShard, axis}; }
  static Spread Partial() { return {Kind::kPartial}; }

  Kind kind;
  int axis = 0;
};

// A grid of ranks, and a tensor's place on it.
struct Distribution {
  // Checks it for a tensor of that many dimensions, in a job of that size.
  absl::Status Validate(int dimensions, int world_size) const;
  std::string ToString() const;

  // What the rank at `place` in `ranks` holds. Two axes that shard the same one cut it in turn.
  Box PieceAt(int place, const std::vector<int64_t>& shape) const;
  // Its number among the ranks that differ from it only on axes of this kind, and their count.
  int IndexAmong(Spread::Kind kind, int place) const;
  int CountOf(Spread::Kind kind) const;

  std::vector<int> mesh_shape;
  std::vector<int> ranks;       // Row-major.
  std::vector<Spread> spreads;  // By axis of the mesh.
};

}  // namespace shardkeep
