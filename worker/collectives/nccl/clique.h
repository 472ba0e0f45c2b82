#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/base/clock.h"
#include "common/device/cuda/cuda_device.h"
#include "worker/collectives/nccl/nccl_api.h"
#include "worker/collectives/topology.h"

namespace shardkeep {

// All of one member's NCCL communicators for one generation. They fail, and are aborted, together:
// an abort waits for the whole GPU, where the collective of another may be stuck.
//
// NCCL does not always report a peer's death, and an aborted collective looks complete. So a
// watchdog gives each collective a deadline, and the failure is set before anything is aborted.
class NcclClique {
 public:
  using Call = std::function<NcclResult(NcclApi&, NcclComm)>;

  explicit NcclClique(const Topology& topology);
  ~NcclClique();

  // Makes a communicator from a fresh id, and returns its index. All of `topology`'s members call
  // it together, with a key that is new.
  absl::StatusOr<int> Join(const Topology& topology, const std::string& key);

  // Makes `call` with a communicator, and returns once its work is on `stream`, or never will be.
  // One thread does so.
  void Issue(int index, Stream& stream, const Call& call);
  // Sets the timeout of the collectives that are issued from now on.
  void SetTimeout(absl::Duration timeout) { timeout_ = timeout; }

  // These two are thread-safe.
  absl::Status Poll() const;
  void Fail(const absl::Status& status);

 private:
  struct InFlight {
    std::shared_ptr<Event> end;
    Deadline deadline;
  };

  // Calls NCCL unless something has failed, and polls until the call is no longer in progress.
  void Complete(int index, const std::function<NcclResult(NcclComm&)>& call);
  absl::Status Explain(NcclResult result) const;
  absl::Status Overdue(const Deadline& deadline) const;
  void Watch();
  absl::Status Inspect();
  void AbortAll();

  const std::shared_ptr<NcclApi> api_;
  const CudaDevice& device_;
  const Interrupt& interrupt_;
  const int rank_;
  absl::Duration timeout_;
  absl::Mutex calls_ ABSL_ACQUIRED_BEFORE(mutex_);  // Held around every call and every group.
  std::vector<NcclComm> comms_ ABSL_GUARDED_BY(calls_);

  mutable absl::Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::deque<InFlight> in_flight_ ABSL_GUARDED_BY(mutex_);
  absl::Notification aborted_;
  std::thread watchdog_;
};

}  // namespace shardkeep
