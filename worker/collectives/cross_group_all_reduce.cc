#include "worker/collectives/cross_group_all_reduce.h"

#include "common/status.h"

namespace shardkeep {
namespace {

int64_t ShareOfEach(int64_t floats, int64_t members) {
  const int64_t unit = Plan::kAlignment * members;
  return (floats + unit - 1) / unit * Plan::kAlignment;
}

}  // namespace

absl::StatusOr<std::unique_ptr<CrossGroupAllReduce>> CrossGroupAllReduce::Connect(
    const Topology& topology, const Plan& plan) {
  const auto members = static_cast<int>(topology.members.size());
  std::unique_ptr<CrossGroupAllReduce> cross_group(new CrossGroupAllReduce(topology.self, members));
  const int64_t share =
      ShareOfEach(std::max(topology.slice_floats, 2 * plan.sync_entries()), members);
  SK_ASSIGN_OR_RETURN(cross_group->buffer_,
                      topology.device.AllocateShared(share * members * int64_t{sizeof(float)}));
  Topology own = topology;
  own.arena = cross_group->buffer_.get();
  own.slice_floats = share;
  SK_ASSIGN_OR_RETURN(auto communicators, shardkeep::Connect(own, 1));
  cross_group->communicator_ = std::move(communicators[0]);
  return cross_group;
}

void CrossGroupAllReduce::Sum(std::span<float> values, Stream& stream) {
  const int64_t share = ShareOfEach(std::ssize(values), members_);
  // What lies past the values is summed too, and never read.
  const std::span<float> padded(buffer_->as<float>(), share * members_);
  stream.Copy(std::as_bytes(values), buffer_->as<std::byte>());
  communicator_->ReduceScatter(padded, &padded[self_ * share], stream);
  communicator_->AllGather(std::as_writable_bytes(padded), stream);
  stream.Copy(buffer_->bytes().first(values.size_bytes()), std::as_writable_bytes(values).data());
}

void CrossGroupAllReduce::Sum(std::span<double> values, Stream& stream) {
  stream.Copy(std::as_bytes(values), buffer_->as<std::byte>());
  communicator_->AllReduce({buffer_->as<double>(), values.size()}, stream);
  stream.Copy(buffer_->bytes().first(values.size_bytes()), std::as_writable_bytes(values).data());
}

void CrossGroupAllReduce::AdoptFirst(std::span<std::byte> bytes, Stream& stream) {
  if (self_ != 0) return communicator_->Exchange({{0, {}, bytes}}, stream);
  std::vector<Transfer> transfers;
  for (int member = 1; member < members_; ++member) {
    transfers.push_back({member, buffer_->bytes().first(bytes.size()), {}});
  }
  stream.Copy(bytes, buffer_->as<std::byte>());
  communicator_->Exchange(std::move(transfers), stream);
}

}  // namespace shardkeep
