#pragma once

#include <utility>
#include <vector>

#include "client/types.h"
#include "common/device/tasks.h"
#include "common/sharding/plan.h"

namespace shardkeep {

// Writes the gradients of one bucket into its buffer, for one round of reductions. Gradients are
// pending from Add until Write, since the buffer may still be in use.
class BucketFill {
 public:
  // Runs the tasks, or at least queues them ahead of any bucket that is issued later.
  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void Write(std::vector<AccumulateTask> tasks) = 0;
    virtual void Cast(std::vector<CastTask> tasks) = 0;
  };

  // The bucket's buffer. One of half precision cannot accumulate, so it takes each tensor once.
  struct Target {
    std::byte* data;
    DType dtype;
  };

  explicit BucketFill(const Bucket& bucket) : bucket_(bucket), written_(bucket.pieces.size()) {}

  void Add(int tensor, const Gradient& gradient);
  bool has_pending() const { return !pending_.empty(); }

  // Moves the pending gradients into `buffer`, adding them to any that were written before.
  void Write(const Target& buffer, Writer& writer);
  // Zeroes the pieces that had no gradient, and returns the tensors that had one. If none had one,
  // `buffer` is not touched.
  std::vector<int> Seal(const Target& buffer, Writer& writer) const;

 private:
  const Bucket& bucket_;
  std::vector<std::pair<size_t, Gradient>> pending_;  // Each has the index of its piece.
  std::vector<bool> written_;                         // By piece.
};

}  // namespace shardkeep
