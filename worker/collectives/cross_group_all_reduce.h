#pragma once

#include <memory>
#include <span>

#include "common/sharding/plan.h"
#include "worker/collectives/topology.h"

namespace shardkeep {

// Collectives among the members that own the same slices, one in each shard group of a part. They
// pass through a buffer of their own, and are otherwise as a Communicator's.
class CrossGroupAllReduce {
 public:
  // `topology` is of those members. Its arena is not used, and its sibling is the shard
  // group's communicator.
  static absl::StatusOr<std::unique_ptr<CrossGroupAllReduce>> Connect(const Topology& topology,
                                                                      const Plan& plan);

  // These two work in place, on a slice or an agenda. All members get the same bits.
  void Sum(std::span<float> values, Stream& stream);
  void Sum(std::span<double> values, Stream& stream);
  // Gives all the first member's bytes of a slice.
  void AdoptFirst(std::span<std::byte> bytes, Stream& stream);

  absl::Status Poll() const { return communicator_->Poll(); }
  void Abort() { communicator_->Abort(); }

 private:
  CrossGroupAllReduce(int self, int members) : self_(self), members_(members) {}

  const int self_;
  const int members_;
  std::unique_ptr<Buffer> buffer_;
  std::unique_ptr<Communicator> communicator_;
};

}  // namespace shardkeep
