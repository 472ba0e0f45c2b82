#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "common/net/worker_channel.h"
#include "worker/base/options.h"

namespace shardkeep {

// A registered worker, serving its trainer, its peers and /metrics until it is destroyed.
class Worker {
 public:
  // Waits for the coordinator, until `check` fails or for `options.connect_timeout`.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(
      WorkerOptions options, const std::function<absl::Status()>& check = nullptr);
  ~Worker();

  // Call this once the trainer has gone. It waits until the committed steps have reached the peers.
  // They may go on reading shards for a lease, or up to the timeout while `keep_serving` holds.
  void FinishWork(const std::function<bool()>& keep_serving);

  // Hands this member's state over at the end of a step, if the job can go on without it. The wait
  // ends early if `check` fails.
  void Drain(const std::function<absl::Status()>& check);

  // Returns a channel for a trainer in this process, and closes any earlier one.
  std::shared_ptr<WorkerChannel> NewChannel();
  // Returns the address that a trainer in another process takes as SHARDKEEP_WORKER.
  std::string address() const;
  const Address& metrics_address() const;

 private:
  struct Parts;
  explicit Worker(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep
