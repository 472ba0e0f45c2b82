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

  // Call this once the trainer has finished. It waits until the committed steps have reached the
  // peers. They may go on reading shards for a lease, or up to the timeout while `keep_serving`
  // holds.
  void FinishWork(const std::function<bool()>& keep_serving);

  // In these three, the wait ends early if `check` fails. Drain hands this member's state over at
  // the end of a step, and returns whether the job could spare it.
  using Check = std::function<absl::Status()>;
  bool Drain(const Check& check);
  // Waits for the grace period, in which the trainer may handle a signal that this worker has had
  // too, and a launcher may decide what becomes of the job.
  void OutlastTrainer(const Check& check);
  // Waits until this worker's shards are safe without it: with their twins, or else in a
  // checkpoint, for which the job stops. Fails if that save has failed.
  absl::Status MakeSafe(const std::string& reason, const Check& check);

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
