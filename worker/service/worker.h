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

  // Once the trainer has gone: waits until the steps that it committed have reached the peers. They
  // may go on reading its shards for a lease, and beyond that, up to the timeout, for as long as
  // `keep_serving` says so.
  void FinishWork(const std::function<bool()>& keep_serving);

  // If the job can go on without this member: hands its state over at the end of a step, and waits
  // for that until `check` fails.
  void Drain(const std::function<absl::Status()>& check);

  // How a trainer reaches an embedded worker. It takes the place of any earlier one.
  std::shared_ptr<WorkerChannel> NewChannel();
  // How it reaches any other: what it takes as SHARDKEEP_WORKER.
  std::string address() const;
  const Address& metrics_address() const;

 private:
  struct Parts;
  explicit Worker(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep
