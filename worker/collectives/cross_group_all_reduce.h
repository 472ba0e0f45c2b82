#pragma once

#include <memory>
#include <span>

#include "common/sharding/plan.h"
#include "worker/collectives/topology.h"

namespace shardkeep {

// Collectives among the members that own the same slices, one in each shard group of a part. They
// pass through a buffer of their own, and otherwise follow the rules of Communicator.
class CrossGroupAllReduce {
 public:
  // `topology` lists those members. Its arena is not used, and its sibling is the shard group's.
  static absl::StatusOr<std::unique_ptr<CrossGroupAllReduce>> Connect(const Topology& topology,
                                                                      const Plan& plan);

  // These two sum a slice or a SyncHeader in place. All members get the same bits.
  void Sum(std::span<float> values, Stream& stream);
  void Sum(std::span<double> values, Stream& stream);
  // Overwrites every member's slice with the first member's.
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
