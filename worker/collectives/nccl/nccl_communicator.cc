#include "worker/collectives/nccl/nccl_communicator.h"

#include "common/device/cuda/cuda_stream.h"
#include "worker/collectives/nccl/clique.h"

namespace shardkeep {
namespace {

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclClique> clique, int index, const Topology& topology)
      : clique_(std::move(clique)),
        index_(index),
        self_(topology.self),
        members_(topology.members.size()) {}

  void ReduceScatter(std::span<const float> send, float* sum, Stream& stream) override {
    clique_->Issue(index_, stream, [&](NcclApi& api, NcclComm comm) {
      return api.ReduceScatter(send.data(), sum, send.size() / members_, NcclType::kFloat32, comm,
                               CudaStream::HandleOf(stream));
    });
  }

  void AllGather(std::span<std::byte> slices, Stream& stream) override {
    const size_t bytes = slices.size() / members_;
    clique_->Issue(index_, stream, [&](NcclApi& api, NcclComm comm) {
      return api.AllGather(slices.data() + self_ * bytes, slices.data(), bytes, NcclType::kByte,
                           comm, CudaStream::HandleOf(stream));
    });
  }

  void AllReduce(std::span<double> values, Stream& stream) override {
    clique_->Issue(index_, stream, [&](NcclApi& api, NcclComm comm) {
      return api.AllReduce(values.data(), values.data(), values.size(), NcclType::kFloat64, comm,
                           CudaStream::HandleOf(stream));
    });
  }

  // The calls form one group, or two members that each send first would wait for each other.
  void Exchange(std::vector<Transfer> transfers, Stream& stream) override {
    if (transfers.empty()) return;
    clique_->Issue(index_, stream, [&](NcclApi& api, NcclComm comm) {
      StreamHandle handle = CudaStream::HandleOf(stream);
      NcclResult first = api.GroupStart();
      const auto keep = [&](NcclResult result) {
        if (first == NcclResult::kSuccess || first == NcclResult::kInProgress) first = result;
      };
      for (const auto& [member, out, in] : transfers) {
        if (!out.empty())
          keep(api.Send(out.data(), out.size(), NcclType::kByte, member, comm, handle));
        if (!in.empty())
          keep(api.Recv(in.data(), in.size(), NcclType::kByte, member, comm, handle));
      }
      keep(api.GroupEnd());
      return first;
    });
  }

  const std::shared_ptr<NcclClique>& clique() const { return clique_; }

  absl::Status Poll() const override { return clique_->Poll(); }
  void Abort() override { clique_->Fail(absl::CancelledError("the collective was aborted")); }

 private:
  const std::shared_ptr<NcclClique> clique_;
  const int index_;
  const size_t self_;
  const size_t members_;
};

// NCCL connects, allocates and loads kernels at the first use of each algorithm, which it chooses
// by size. That should happen while all members are here, and while nothing else is running.
absl::Status WarmUp(const Topology& topology,
                    const std::vector<std::unique_ptr<Communicator>>& communicators) {
  const size_t members = topology.members.size();
  constexpr int64_t kLargeFloats = 1 << 24;  // NCCL chooses the same for all larger sizes.
  const auto largest = static_cast<size_t>(std::max<int64_t>(
      std::min(topology.slice_floats, kLargeFloats / std::ssize(topology.members)), 2));
  SK_ASSIGN_OR_RETURN(
      const auto buffer,
      topology.device.Allocate(static_cast<int64_t>(largest * members * sizeof(float))));
  const std::unique_ptr<Stream> stream = topology.device.NewStream();
  for (const auto& communicator : communicators) {
    for (const size_t slice : {size_t{2}, largest}) {
      const std::span<float> floats(buffer->as<float>(), slice * members);
      communicator->ReduceScatter(floats, &floats[slice * topology.self], *stream);
      communicator->AllGather(std::as_writable_bytes(floats), *stream);
      communicator->AllReduce({buffer->as<double>(), slice / 2}, *stream);
    }
    stream->Drain();
    SK_RETURN_IF_ERROR(communicator->Poll());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Communicator>>> ConnectNccl(const Topology& topology,
                                                                       int count) {
  const auto clique = topology.sibling == nullptr
                          ? std::make_shared<NcclClique>(topology)
                          : dynamic_cast<const NcclCommunicator&>(*topology.sibling).clique();
  clique->SetTimeout(std::max(topology.connect_timeout, topology.collective_timeout));
  std::vector<std::unique_ptr<Communicator>> communicators;
  for (int number = 0; number < count; ++number) {
    SK_ASSIGN_OR_RETURN(const int index, clique->Join(topology, absl::StrCat("nccl/", number)));
    communicators.push_back(std::make_unique<NcclCommunicator>(clique, index, topology));
  }
  SK_RETURN_IF_ERROR(WarmUp(topology, communicators));
  clique->SetTimeout(topology.collective_timeout);
  return communicators;
}

}  // namespace shardkeep
