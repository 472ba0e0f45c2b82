#pragma once

#include <utility>
#include <vector>

#include "client/types.h"
#include "common/device/tasks.h"
#include "common/sharding/plan.h"

namespace shardkeep {

// One bucket's gradients in one round: those that wait to be written, and those that have been.
class BucketFill {
 public:
  // Does the tasks, or at least orders them before any bucket that is issued later.
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void Write(std::vector<AccumulateTask> tasks) = 0;
    virtual void Cast(std::vector<CastTask> tasks) = 0;
  };

  // One of half precision takes each tensor's gradient once.
  struct Target {
    std::byte* data;
    DType dtype;
  };

  explicit BucketFill(const Bucket& bucket) : bucket_(bucket), written_(bucket.pieces.size()) {}

  void Keep(int tensor, const Gradient& gradient);
  bool has_kept() const { return !kept_.empty(); }

  // Moves the kept gradients into `buffer`, adding to any that were written before.
  void Write(const Target& buffer, Writer& writer);
  // Zeroes the pieces that had no gradient, and returns the tensors of the others. If there are no
  // others, `buffer` is not touched.
  std::vector<int> Seal(const Target& buffer, Writer& writer) const;

 private:
  const Bucket& bucket_;
  std::vector<std::pair<size_t, Gradient>> kept_;  // With the index of their piece.
  std::vector<bool> written_;                      // By piece.
};

}  // namespace shardkeep
