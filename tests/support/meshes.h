// Drawn distributions, and a plain model of what they mean.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/sharding/mesh.h"
#include "tests/support/draw.h"

namespace shardkeep {

inline Distribution DrawDistribution(Draw& draw, int world_size, int dimensions) {
  Distribution drawn;
  int size = 1;
  for (int axes = draw.Between(1, 3); axes > 0; --axes) {
    size *= drawn.mesh_shape.emplace_back(draw.Between(1, world_size / size));
    const int kind = draw.Between(-2, dimensions - 1);
    drawn.spreads.push_back(kind >= 0 ? Spread::Shard(kind)
                                      : (kind == -1 ? Spread::Partial() : Spread::Replicate()));
  }
  drawn.ranks.resize(world_size);
  std::iota(drawn.ranks.begin(), drawn.ranks.end(), 0);
  std::shuffle(drawn.ranks.begin(), drawn.ranks.end(), draw.engine());
  drawn.ranks.resize(size);
  return drawn;
}

// The offsets in the whole tensor of a box's elements, found by asking each.
inline std::vector<int64_t> OffsetsOf(const Box& box, const std::vector<int64_t>& whole) {
  std::vector<int64_t> offsets;
  for (int64_t offset = 0; offset < Box::Of(whole).elements(); ++offset) {
    bool inside = true;
    int64_t rest = offset;
    for (size_t axis = whole.size(); axis-- > 0; rest /= whole[axis]) {
      const int64_t index = rest % whole[axis] - box.origin[axis];
      inside = inside && index >= 0 && index < box.shape[axis];
    }
    if (inside) offsets.push_back(offset);
  }
  return offsets;
}

}  // namespace shardkeep
