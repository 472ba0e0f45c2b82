#pragma once

#include <memory>

#include "absl/synchronization/mutex.h"
#include "common/net/worker_channel.h"
#include "worker/service/trainer_session.h"

namespace shardkeep {

// The channel to a trainer in the worker's own process. A message is delivered on its sender's
// thread. The channel may outlive the worker, which closes it first.
class EmbeddedChannel final : public WorkerChannel {
 public:
  EmbeddedChannel(v1::DescribeResponse worker, const TrainerSession::Factory& new_session);
  ~EmbeddedChannel() override { Close(); }

  const v1::DescribeResponse& worker() const override { return worker_; }
  void Listen(Listener listener) override;
  void Send(v1::TrainerMessage message) override;
  bool AwaitLaunches(uint64_t handle, absl::Duration timeout) override;
  void Close() override;

 private:
  class Outlet;

  void End(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::DescribeResponse worker_;
  const std::shared_ptr<Outlet> outlet_;  // Models hold it too, and may answer after Close.
  absl::Mutex mutex_;
  std::unique_ptr<TrainerSession> session_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
