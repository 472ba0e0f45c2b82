#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/device/device.h"
#include "worker/collectives/communicator.h"

namespace shardkeep {

// A reduce-scatter that moves half-precision values, and sums them in float32. NCCL's own would
// round after every addition.
//
// Members send each other their slices, and each sums what it gets. If there are several hosts with
// several members, each host first sums its own gradients, dividing the slices among its members.
// So the network carries one float32 sum of a slice from each host, not a copy from each member.
class HalfReduction {
 public:
  // `hosts` has a number for each member, equal within a host. No slice may exceed `largest_slice`.
  static absl::StatusOr<std::unique_ptr<HalfReduction>> Create(Device& device,
                                                               const std::vector<int>& hosts,
                                                               int self, int64_t largest_slice);

  // Like Communicator::ReduceScatter, but `send` holds values of `dtype`.
  void Run(std::span<const std::byte> send, DType dtype, float* sum, Communicator& communicator,
           Stream& stream) const;

 private:
  // The members of a host, ascending.
  using Host = std::vector<int>;

  HalfReduction(const std::vector<int>& hosts, int self);

  // Returns the first of the slices that the `index`th member of a host sums for that host.
  int64_t FirstOf(const Host& host, int64_t index) const {
    return index * members_ / std::ssize(host);
  }
  void SumAcrossHosts(int64_t count, float* sum, Communicator& communicator, Stream& stream) const;

  const int self_;
  const int64_t members_;
  std::vector<Host> hosts_;  // If no two members share a host, all count as one host.
  Host own_;
  // The slices that this member sums for its host.
  int64_t first_ = 0;
  int64_t end_ = 0;
  std::unique_ptr<Buffer> landing_;
  std::unique_ptr<Buffer> host_sums_;
};

}  // namespace shardkeep
