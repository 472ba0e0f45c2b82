#include "worker/collectives/half_reduction.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/status.h"

namespace shardkeep {

HalfReduction::HalfReduction(const std::vector<int>& hosts, int self)
    : self_(self), members_(std::ssize(hosts)) {
  std::map<int, Host> by_number;
  for (int member = 0; member < members_; ++member) by_number[hosts[member]].push_back(member);
  own_ = by_number[hosts[self]];
  for (auto& [number, host] : by_number) hosts_.push_back(std::move(host));
  if (std::ssize(hosts_) == members_) {
    own_.resize(members_);
    std::iota(own_.begin(), own_.end(), 0);
    hosts_ = {own_};
  }
  const int64_t index = std::ranges::find(own_, self) - own_.begin();
  first_ = FirstOf(own_, index);
  end_ = FirstOf(own_, index + 1);
}

absl::StatusOr<std::unique_ptr<HalfReduction>> HalfReduction::Create(Device& device,
                                                                     const std::vector<int>& hosts,
                                                                     int self,
                                                                     int64_t largest_slice) {
  std::unique_ptr<HalfReduction> made(new HalfReduction(hosts, self));
  const int64_t summed = (made->end_ - made->first_) * largest_slice;
  int64_t landing_bytes = summed * std::ssize(made->own_) * SizeOf(DType::kBFloat16);
  if (made->hosts_.size() > 1) {
    constexpr int64_t kSumBytes = sizeof(float);
    landing_bytes = std::max(landing_bytes, largest_slice * std::ssize(made->hosts_) * kSumBytes);
    SK_ASSIGN_OR_RETURN(made->host_sums_, device.Allocate(summed * kSumBytes));
  }
  SK_ASSIGN_OR_RETURN(made->landing_, device.Allocate(landing_bytes));
  return made;
}

void HalfReduction::Run(std::span<const std::byte> send, DType dtype, float* sum,
                        Communicator& communicator, Stream& stream) const {
  const int64_t slice_bytes = std::ssize(send) / members_;
  const int64_t own_bytes = (end_ - first_) * slice_bytes;
  std::vector<Transfer> transfers;
  for (int64_t index = 0; index < std::ssize(own_); ++index) {
    const int64_t first = FirstOf(own_, index);
    const auto outgoing =
        send.subspan(first * slice_bytes, (FirstOf(own_, index + 1) - first) * slice_bytes);
    const auto incoming = landing_->bytes().subspan(index * own_bytes, own_bytes);
    if (own_[index] == self_) {
      stream.Copy(outgoing, incoming.data());
    } else {
      transfers.push_back({own_[index], outgoing, incoming});
    }
  }
  communicator.Exchange(std::move(transfers), stream);
  stream.Sum({.addends = landing_->bytes().data(),
              .parts = static_cast<int>(own_.size()),
              .dtype = dtype,
              .count = own_bytes / SizeOf(dtype),
              .target = host_sums_ ? host_sums_->as<float>() : sum});
  if (host_sums_) SumAcrossHosts(slice_bytes / SizeOf(dtype), sum, communicator, stream);
}

void HalfReduction::SumAcrossHosts(int64_t count, float* sum, Communicator& communicator,
                                   Stream& stream) const {
  const int64_t bytes = count * int64_t{sizeof(float)};
  std::map<int, Transfer> by_member;
  for (auto owner = static_cast<int>(first_); owner < end_; ++owner) {
    by_member[owner].outgoing = host_sums_->bytes().subspan((owner - first_) * bytes, bytes);
  }
  for (int64_t number = 0; number < std::ssize(hosts_); ++number) {
    const Host& host = hosts_[number];
    int64_t index = 0;
    while (FirstOf(host, index + 1) <= self_) ++index;
    by_member[host[index]].incoming = landing_->bytes().subspan(number * bytes, bytes);
  }
  std::vector<Transfer> transfers;
  for (const auto& [member, transfer] : by_member) {
    if (member == self_) {
      stream.Copy(transfer.outgoing, transfer.incoming.data());
    } else {
      transfers.push_back({member, transfer.outgoing, transfer.incoming});
    }
  }
  communicator.Exchange(std::move(transfers), stream);
  stream.Sum(
      {landing_->bytes().data(), static_cast<int>(hosts_.size()), DType::kFloat32, count, sum});
}

}  // namespace shardkeep
