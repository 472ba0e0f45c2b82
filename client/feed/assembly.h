#pragma once

#include <span>
#include <string>
#include <vector>

#include "client/feed.h"
#include "client/feed/owners.h"
#include "common/sharding/box.h"

namespace shardkeep {

// Puts whole tensors together from the runs that the members publish.
class Assembly {
 public:
  // Takes the tensors whose names begin with `prefix`, and leaves that out. Fails unless the
  // members' runs make each of them up.
  static absl::StatusOr<Assembly> Make(std::span<const v1::PinResponse> pins,
                                       const std::string& prefix);

  const std::vector<FeedTensor>& tensors() const { return tensors_; }
  const std::vector<Owners::RunId>& RunsOf(int tensor) const { return shapes_[tensor].ids; }
  // `patches` has one for each of the tensor's runs. It returns nothing if they are of bytes and
  // cover only a part of it, since an element may then be in two runs.
  absl::StatusOr<std::optional<TensorUpdate>> Join(int tensor,
                                                   std::span<const v1::Patch> patches) const;

 private:
  struct Run {
    Box piece;
    int64_t offset;
    int64_t count;
  };
  // All of this is in units.
  struct Shape {
    int unit;
    Box whole;
    std::vector<int64_t> strides;
    std::vector<Run> runs = {};
    std::vector<Owners::RunId> ids = {};  // By run.
  };

  static absl::Status AddRun(Shape& shape, const v1::FeedLayout& layout, Owners::RunId id);

  std::vector<FeedTensor> tensors_;
  std::vector<Shape> shapes_;
};

}  // namespace shardkeep
