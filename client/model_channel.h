#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "client/connection.h"
#include "client/gradient_scheduler.h"

namespace shardkeep {

// One model's conversation with the worker: what has been asked, and what is known to be done.
// Messages are read only during calls. Not thread-safe.
class ModelChannel final : public GradientScheduler::Worker {
 public:
  ModelChannel(std::shared_ptr<Connection> connection, int buckets);
  // Leaves the model.
  ~ModelChannel() override;

  // Sends a request and waits for its answer.
  absl::StatusOr<v1::WorkerMessage> Ask(v1::TrainerMessage request);
  // Held back, and merged with like edits, until something else is sent.
  void Edit(const v1::Edit& edit);

  void BeginRound(const std::vector<int>& buckets) override;
  void Issue(int bucket, std::optional<int> slot, const std::vector<int>& tensors) override;
  absl::StatusOr<bool> AwaitReduced(uint64_t count, absl::Duration patience) override;
  // Waits until the weights of these buckets are whole. That can be so in a model that has failed.
  absl::Status AwaitWeights(int first_bucket, int end_bucket);

  // Why the model cannot go on, as far as is known.
  const absl::Status& failure() const { return failure_; }

 private:
  void Send(v1::TrainerMessage message);
  void SendHeldEdit();
  // Reads messages until `done`.
  absl::Status Await(const std::function<bool()>& done, const Deadline& deadline);
  void Take(v1::WorkerMessage message);

  const std::shared_ptr<Connection> connection_;
  const uint64_t handle_;
  const std::shared_ptr<Connection::Inbox> inbox_;
  bool opened_ = false;
  std::optional<v1::Edit> held_edit_;
  absl::Status failure_;
  std::optional<v1::WorkerMessage> answer_;
  bool stepping_ = false;  // The worker may begin an update at any moment.
  uint64_t reduced_ = 0;
  std::vector<bool> in_flight_;  // By bucket.
};

}  // namespace shardkeep
