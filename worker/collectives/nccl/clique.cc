#include "worker/collectives/nccl/clique.h"

#include <cstdlib>

#include "common/base/logging.h"

namespace shardkeep {
namespace {

constexpr absl::Duration kWatchInterval = absl::Milliseconds(20);
constexpr absl::Duration kAbortTimeout = absl::Seconds(60);

}  // namespace

NcclClique::NcclClique(const Topology& topology)
    : api_(topology.nccl),
      device_(dynamic_cast<const CudaDevice&>(topology.device)),
      interrupt_(topology.interrupt),
      rank_(topology.members[topology.self].rank),
      timeout_(topology.collective_timeout),
      watchdog_([this] { Watch(); }) {}

// Destroying a communicator in good order needs its peers, and aborting one does not.
NcclClique::~NcclClique() {
  Fail(absl::CancelledError());
  watchdog_.join();
}

absl::StatusOr<int> NcclClique::Join(const Topology& topology, const std::string& key) {
  NcclId id{};
  if (topology.self == 0) {
    // This starts the listener that the others will call, so the id must be made here.
    SK_RETURN_IF_ERROR(device_.MakeCurrent());
    SK_RETURN_IF_ERROR(Explain(api_->GetUniqueId(&id)));
    SK_RETURN_IF_ERROR(topology.rendezvous.Put(key, {id.bytes.begin(), id.bytes.end()}));
  } else {
    SK_ASSIGN_OR_RETURN(const std::string bytes, topology.rendezvous.Get(key));
    bytes.copy(id.bytes.data(), id.bytes.size());
  }
  const auto members = static_cast<int>(topology.members.size());
  const int index = [this] {
    const absl::MutexLock lock(&calls_);
    comms_.push_back(nullptr);
    return static_cast<int>(comms_.size()) - 1;
  }();
  Complete(index,
           [&](NcclComm& comm) { return api_->CommInitRank(&comm, members, id, topology.self); });
  SK_RETURN_IF_ERROR(Poll());
  return index;
}

void NcclClique::Issue(int index, Stream& stream, const Call& call) {
  Complete(index, [&](NcclComm comm) { return call(*api_, comm); });
  InFlight collective{stream.Record(), Deadline(timeout_)};
  const absl::MutexLock lock(&mutex_);
  if (failure_.ok()) in_flight_.push_back(std::move(collective));
}

void NcclClique::Complete(int index, const std::function<NcclResult(NcclComm&)>& call) {
  const Deadline deadline(timeout_);
  Fail(device_.MakeCurrent());
  bool called = false;
  // The shortest sleep takes about 55 microseconds, and most calls are over by then.
  const Deadline spinning(absl::Microseconds(100));
  for (const Backoff backoff;;) {
    {
      const absl::MutexLock lock(&calls_);
      if (!Poll().ok()) break;
      NcclComm& comm = comms_[index];
      const NcclResult result =
          std::exchange(called, true) ? api_->CommGetAsyncError(comm) : call(comm);
      if (result == NcclResult::kSuccess) return;
      if (result != NcclResult::kInProgress) Fail(Explain(result));
    }
    if (deadline.passed()) Fail(Overdue(deadline));
    if (spinning.passed()) backoff.Pause();
  }
  // Until the abort is done, a thread of NCCL's may still put the work on the stream.
  Fail(Poll());
  aborted_.WaitForNotification();
}

absl::Status NcclClique::Poll() const {
  const absl::MutexLock lock(&mutex_);
  return failure_.ok() ? device_.Poll() : failure_;
}

void NcclClique::Fail(const absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  failure_.Update(status);
}

absl::Status NcclClique::Explain(NcclResult result) const {
  if (result == NcclResult::kSuccess) return absl::OkStatus();
  return Unavailable(
      "NCCL has failed on rank ", rank_, ": ", api_->GetErrorString(result),
      ". Give each rank a GPU of its own, and run with NCCL_DEBUG=WARN for the cause.");
}

absl::Status NcclClique::Overdue(const Deadline& deadline) const {
  return Aborted("rank ", rank_, " gave up waiting for its peers in NCCL after ",
                 absl::FormatDuration(deadline.length()),
                 ". Every rank must reach the same steps; if one may take that long, raise "
                 "--timeout.");
}

void NcclClique::Watch() {
  const auto failed = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !failure_.ok(); };
  while (true) {
    Fail(Inspect());
    const absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&failed), kWatchInterval)) break;
  }
  const std::jthread last_resort([this] {
    if (aborted_.WaitForNotificationWithTimeout(kAbortTimeout)) return;
    LogError("rank ", rank_,
             " cannot abort NCCL, and must end to free its GPU. The cause was: ", Poll().message());
    std::_Exit(1);
  });
  AbortAll();
  aborted_.Notify();
}

absl::Status NcclClique::Inspect() {
  if (interrupt_.raised()) return absl::CancelledError("interrupted");
  {
    const absl::MutexLock lock(&mutex_);
    while (!in_flight_.empty() && in_flight_.front().end->Reached()) in_flight_.pop_front();
    if (in_flight_.empty()) return absl::OkStatus();
    if (in_flight_.front().deadline.passed()) return Overdue(in_flight_.front().deadline);
  }
  const absl::MutexLock lock(&calls_);
  for (NcclComm comm : comms_) {
    const NcclResult result =
        comm == nullptr ? NcclResult::kSuccess : api_->CommGetAsyncError(comm);
    if (result != NcclResult::kInProgress) SK_RETURN_IF_ERROR(Explain(result));
  }
  return device_.Poll();
}

void NcclClique::AbortAll() {
  device_.MakeCurrent().IgnoreError();
  // They are aborted in one group. Alone, each would wait for the GPU, and so for the next one.
  const absl::MutexLock lock(&calls_);
  api_->GroupStart();
  for (NcclComm& comm : comms_) {
    if (comm != nullptr) api_->CommAbort(std::exchange(comm, nullptr));
  }
  api_->GroupEnd();
}

}  // namespace shardkeep
