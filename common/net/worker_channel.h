#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "shardkeep/v1/worker.pb.h"

namespace shardkeep {

// Carries the messages between a trainer and its worker: over gRPC to a daemon, or by plain calls
// to a worker in the same process. Thread-safe.
class WorkerChannel {
 public:
  // Both are called on any thread. `ended` is called once, and nothing is called after it.
  struct Listener {
    std::function<void(v1::WorkerMessage)> receive;
    std::function<void(const absl::Status&)> ended;
  };

  virtual ~WorkerChannel() = default;

  virtual const v1::DescribeResponse& worker() const = 0;
  // Call once, before Send.
  virtual void Listen(Listener listener) = 0;
  virtual void Send(v1::TrainerMessage message) = 0;
  // Waits until the worker has launched all that it can of what was sent to this model. Returns
  // false if `timeout` runs out first. A daemon is not waited for, as its launches do not block a
  // trainer's.
  virtual bool AwaitLaunches(uint64_t handle, absl::Duration timeout) = 0;
  // Closes the channel, and returns once `ended` has been called.
  virtual void Close() = 0;
};

}  // namespace shardkeep
