#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "common/dtype.h"
#include "shardkeep/v1/model.pb.h"

namespace shardkeep {

// A model's state at one step, wherever it lies and however it is cut: in a checkpoint, or with
// the members of another layout.
class RangeSource {
 public:
  virtual ~RangeSource() = default;

  // Fills `host` with a tensor's elements from `offset` on, in memory order. Masters that were
  // never made read as zeros.
  virtual absl::Status Read(v1::Range::Array array, int tensor, int64_t offset,
                            std::span<std::byte> host) = 0;
};

// The type of an array's elements, for weights of type `weights`.
constexpr DType DTypeOf(v1::Range::Array array, DType weights) {
  return array == v1::Range::ARRAY_WEIGHTS ? weights : DType::kFloat32;
}

}  // namespace shardkeep
