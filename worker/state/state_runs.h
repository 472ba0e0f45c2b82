#pragma once

#include <functional>
#include <vector>

#include "worker/state/shard_store.h"

namespace shardkeep {

// A part of one array of one tensor in a member's slices, small enough for a message.
struct StateRun {
  v1::Range range;
  int tensor;
  int64_t tensor_offset;
  DType dtype;

  int64_t bytes() const { return range.count() * SizeOf(dtype); }
};

// Cuts a range of any length into ones that fit a message.
std::vector<v1::Range> Cut(v1::Range::Array array, int bucket, int64_t offset, int64_t count);

// Lists all state in a store, given each tensor's number of moments. Byte tensors are left out.
std::vector<StateRun> RunsOf(ShardStore& store, const std::function<int(int tensor)>& moments);

}  // namespace shardkeep
