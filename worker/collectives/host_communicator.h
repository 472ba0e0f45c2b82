#pragma once

#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/collectives/communicator.h"
#include "worker/collectives/link.h"

namespace shardkeep {

// Collectives on a CpuStream, over one link to each peer. Each is a single direct swap with every
// peer: of b bytes in all, a member sends and receives b(n-1)/n, the least possible, for
// ReduceScatter and AllGather, and b(n-1) for AllReduce, which is for small values.
//
// Sums are taken in the members' order, so their bits depend on neither timing nor transport.
class HostCommunicator final : public Communicator {
 public:
  // `ranks` gives each member's rank in the job, for errors.
  HostCommunicator(int self, std::vector<int> ranks, Links links);

  void ReduceScatter(std::span<const float> send, float* sum, Stream& stream) override;
  void ReduceAndMeasure(std::span<const float> send, float* sum, std::vector<FoldTask> squares,
                        Stream& stream) override;
  void AllGather(std::span<std::byte> slices, Stream& stream) override;
  void AllReduce(std::span<double> values, Stream& stream) override;
  void Exchange(std::vector<Transfer> transfers, Stream& stream) override;
  absl::Status Poll() const override;
  void Abort() override;

 private:
  enum class Operation : uint64_t { kReduceScatter = 1, kAllReduce, kExchange };
  // Receives a pointer to each member's bytes, which are valid only during the call.
  using Consumer = std::function<void(std::vector<const std::byte*>&)>;

  void Enqueue(Stream& stream, std::function<absl::Status(Span&)> collective);
  absl::Status Swap(Operation operation, const std::vector<Transfer>& transfers, Span& span,
                    const Consumer& consume);
  // Swaps with every peer: each gets `bytes` from `send + member * stride`.
  absl::Status SwapWithAll(Operation operation, const std::byte* send, size_t stride, size_t bytes,
                           Span& span, const Consumer& consume);
  absl::Status Explain(int member, const absl::Status& status) const;
  void Poison(const absl::Status& status);

  const int self_;
  const std::vector<int> ranks_;
  // Where peers' bytes land when a link must copy them. Otherwise it is never touched, and costs
  // no memory. It outlives the links, which may write to it until they are closed.
  std::unique_ptr<std::byte[]> landing_;  // NOLINT(modernize-avoid-c-arrays): not zeroed.
  size_t landing_bytes_ = 0;
  const Links links_;

  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
