#include "worker/collectives/host_communicator.h"

#include <algorithm>

#include "common/base/clock.h"
#include "common/device/cpu_kernels.h"
#include "common/device/cpu_stream.h"
#include "common/status.h"

namespace shardkeep {

HostCommunicator::HostCommunicator(int self, std::vector<int> ranks, Links links)
    : self_(self), ranks_(std::move(ranks)), links_(std::move(links)) {}

void HostCommunicator::ReduceScatter(std::span<const float> send, float* sum, Stream& stream) {
  ReduceAndMeasure(send, sum, {}, stream);
}

void HostCommunicator::ReduceAndMeasure(std::span<const float> send, float* sum,
                                        std::vector<FoldTask> squares, Stream& stream) {
  Enqueue(stream, [this, send, sum, squares = std::move(squares)](Span& span) {
    const size_t count = send.size() / ranks_.size();
    const size_t bytes = count * sizeof(float);
    const auto add = [&](const std::vector<const std::byte*>& received) {
      std::vector<const float*> slices(received.size());
      std::transform(received.begin(), received.end(), slices.begin(),
                     [](const std::byte* slice) { return reinterpret_cast<const float*>(slice); });
      SumOnCpu(slices, {sum, count}, squares);
    };
    return SwapWithAll(Operation::kReduceScatter, std::as_bytes(send).data(), bytes, bytes, span,
                       add);
  });
}

void HostCommunicator::AllGather(std::span<std::byte> slices, Stream& stream) {
  const size_t bytes = slices.size() / ranks_.size();
  std::vector<Transfer> transfers;
  for (int member = 0; member < std::ssize(ranks_); ++member) {
    if (member == self_) continue;
    transfers.push_back(
        {member, slices.subspan(self_ * bytes, bytes), slices.subspan(member * bytes, bytes)});
  }
  Exchange(std::move(transfers), stream);
}

void HostCommunicator::AllReduce(std::span<double> values, Stream& stream) {
  Enqueue(stream, [this, values](Span& span) {
    // Peers read `values` until the swap is over, so the sums wait elsewhere.
    std::vector<double> sums(values.size());
    const auto add = [&](const std::vector<const std::byte*>& received) {
      for (const std::byte* bytes : received) {
        std::transform(sums.begin(), sums.end(), reinterpret_cast<const double*>(bytes),
                       sums.begin(), std::plus<>());
      }
    };
    SK_RETURN_IF_ERROR(SwapWithAll(Operation::kAllReduce, std::as_bytes(values).data(), 0,
                                   values.size_bytes(), span, add));
    std::copy(sums.begin(), sums.end(), values.begin());
    return absl::OkStatus();
  });
}

void HostCommunicator::Exchange(std::vector<Transfer> transfers, Stream& stream) {
  Enqueue(stream, [this, transfers = std::move(transfers)](Span& span) {
    return Swap(Operation::kExchange, transfers, span, [&](const auto& received) {
      for (const auto& [member, outgoing, incoming] : transfers) {
        if (received[member] == incoming.data()) continue;
        CopyOnCpu({received[member], incoming.size()}, incoming.data());
      }
    });
  });
}

absl::Status HostCommunicator::Poll() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

void HostCommunicator::Abort() {
  Poison(absl::CancelledError("the collective was aborted"));
  for (const auto& link : links_) {
    if (link) link->Abort();
  }
}

void HostCommunicator::Enqueue(Stream& stream, std::function<absl::Status(Span&)> collective) {
  dynamic_cast<CpuStream&>(stream).Enqueue([this, collective = std::move(collective)](Span& span) {
    if (Poll().ok()) Poison(collective(span));
  });
}

absl::Status HostCommunicator::SwapWithAll(Operation operation, const std::byte* send,
                                           size_t stride, size_t bytes, Span& span,
                                           const Consumer& consume) {
  if (const size_t needed = bytes * ranks_.size(); needed > landing_bytes_) {
    landing_.reset(new std::byte[needed]);  // NOLINT(modernize-make-unique): that would zero it.
    landing_bytes_ = needed;
  }
  std::vector<Transfer> transfers;
  for (int member = 0; member < std::ssize(ranks_); ++member) {
    if (member == self_) continue;
    transfers.push_back(
        {member, {send + member * stride, bytes}, {landing_.get() + member * bytes, bytes}});
  }
  return Swap(operation, transfers, span, [&](std::vector<const std::byte*>& received) {
    received[self_] = send + self_ * stride;
    consume(received);
  });
}

absl::Status HostCommunicator::Swap(Operation operation, const std::vector<Transfer>& transfers,
                                    Span& span, const Consumer& consume) {
  const auto with_each = [&](const auto& action) {
    for (const Transfer& transfer : transfers) {
      SK_RETURN_IF_ERROR(Explain(transfer.member, action(transfer, *links_[transfer.member])));
    }
    return absl::OkStatus();
  };
  const auto code = static_cast<uint64_t>(operation);

  SK_RETURN_IF_ERROR(with_each([&](const Transfer& transfer, Link& link) {
    return link.Post({code, transfer.outgoing.size(), transfer.incoming.size()}, transfer.outgoing,
                     transfer.incoming);
  }));
  const int64_t posted_ns = NowNs();
  SK_RETURN_IF_ERROR(with_each([&](const Transfer& transfer, Link& link) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const Greeting peer, link.AwaitPeer());
    if (peer.operation != code || peer.outgoing_bytes != transfer.incoming.size() ||
        peer.incoming_bytes != transfer.outgoing.size()) {
      return absl::InternalError("the two issued different collectives");
    }
    return absl::OkStatus();
  }));
  span.peer_wait_ns += NowNs() - posted_ns;

  std::vector<const std::byte*> received(ranks_.size());
  SK_RETURN_IF_ERROR(with_each([&](const Transfer& transfer, Link& link) -> absl::Status {
    SK_ASSIGN_OR_RETURN(received[transfer.member], link.Receive());
    return absl::OkStatus();
  }));
  consume(received);
  SK_RETURN_IF_ERROR(with_each([](const Transfer&, Link& link) { return link.Release(); }));
  return with_each([](const Transfer&, Link& link) { return link.Drain(); });
}

absl::Status HostCommunicator::Explain(int member, const absl::Status& status) const {
  if (status.ok()) return status;
  if (absl::IsDeadlineExceeded(status)) {
    return Aborted("rank ", ranks_[self_], " gave up waiting for rank ", ranks_[member], " (",
                   status.message(),
                   "). Every rank must reach the same steps; if one may take that long, raise "
                   "--timeout.");
  }
  return Aborted("rank ", ranks_[member], "'s worker is gone: rank ", ranks_[self_],
                 " lost its link to it (", status.message(),
                 "). Look at its host and its log, then start the job again.");
}

void HostCommunicator::Poison(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  failure_.Update(status);
}

}  // namespace shardkeep
